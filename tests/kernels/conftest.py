import os

os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is defined
