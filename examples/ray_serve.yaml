# serve run examples/ray_serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: jetllama
    import_path: jetllama.server.ray_serve:build
    args:
      checkpoint_path: HuggingFaceTB/SmolLM2-360M-Instruct
      quantize_weights: true
      quantize_kv_cache: true
      batch_size: 16
      max_cache_length: 2048
    deployments:
      - name: jetllama
        num_replicas: auto
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 12  # A little under batch_size.
        ray_actor_options:
          num_cpus: 1
          # For each replica's accelerators: `resources: {TPU: 4}` or `num_gpus: 1`.
          runtime_env:
            env_vars:
              JETLLAMA_NUM_THREADS: "1"  # Keep it equal to num_cpus, which Ray does not enforce.
