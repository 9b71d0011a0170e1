"""From a config to a model on its devices, in a layout that fits their memory."""
