"""The Llama architecture, its shapes and how it is split over devices."""
