"""`jetllama check`: are the kernels right on this machine, and how fast are they?"""
