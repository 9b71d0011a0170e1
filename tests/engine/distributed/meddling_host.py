"""A follower, with a thread that uses JAX's store as anyone who reaches it could.

    python -m tests.engine.distributed.meddling_host FOLDER FLAGS...

Once FOLDER has a file named `forged` or `replayed`, the thread copies every step from the store to
FOLDER, and then writes the next one itself.
"""

import sys
import threading
from pathlib import Path

from jax._src.distributed import global_state

from jetllama.cli.main import main
from tests.processes import eventually


def meddle(folder):
    (order,) = eventually(lambda: list(folder.iterdir()), 400)
    store = global_state.client
    steps = dict(store.key_value_dir_get_bytes("jetllama/steps/0"))
    for number, step in enumerate(steps.values()):
        (folder / f"step-{number}").write_bytes(step)
    message = b"stop" if order.name == "forged" else steps["jetllama/steps/0/0"]
    store.key_value_set_bytes(f"jetllama/steps/0/{len(steps)}", message)


if __name__ == "__main__":
    threading.Thread(target=meddle, args=[Path(sys.argv[1])], daemon=True).start()
    main(["serve", *sys.argv[2:]])
