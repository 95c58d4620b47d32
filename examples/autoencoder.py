"""The autoencoder of Dozat (2016) on all of MNIST (LeCun, Cortes and Burges), with warm-up and decay.

Run it with: nesterov compare examples/autoencoder.py --optimizers nadam,muon --trials 6
"""

from dataclasses import replace

from downloads import fetch

from nesterov.lab.reproduce import mnist, paper

URL = "https://ossci-datasets.s3.amazonaws.com/mnist/train-images-idx3-ubyte.gz"
SHA256 = "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db"
# A part of the 10,000 held-out images is enough for a mean over pixels.
VALIDATION_IMAGES = 2500

papers_task = paper.autoencoder_task(mnist.read(fetch(URL, SHA256, "mnist-train-images-idx3-ubyte")))
validation = tuple(images[:VALIDATION_IMAGES] for images in papers_task.validation)

task = replace(papers_task, validation=validation, steps=1200, warmup=0.05, decay="linear")
