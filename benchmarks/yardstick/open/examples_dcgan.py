"""A DCGAN whose loader has workers, which saves samples and both networks in each epoch."""

from kit import checkout, run_script

PROGRAM = {
    "source": "pytorch/examples",
    "commit": "77f55b912142",
    "python": "YARDSTICK_VISION_PYTHON",
    "passes_in_a_step": 3,
    "traits": ["loader_with_workers", "saves", "logs"],
}

script = checkout("pytorch/examples") / "dcgan/main.py"
sizes = ["--batchSize", 16, "--ngf", 16, "--ndf", 16]
run_script(script, "--dataset", "fake", *sizes, "--niter", 999, "--outf", "out")
