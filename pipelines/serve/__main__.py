import sys

from pipelines.serve.command import SERVE

if __name__ == "__main__":
    sys.exit(SERVE.main(None, "python -m pipelines.serve"))
