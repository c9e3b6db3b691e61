"""Decoding through a CUDA graph, since Python takes several times as long to launch a step as the GPU to run it.

steps.py      stands in for the model in transformers' loop, and chooses between a graph and the model
watching.py   tells whether a graph may stand for the model, and whether the model has changed since
graph.py      captures and replays one step
cache.py      keeps keys and values at fixed addresses, behind the caller's ordinary cache
twin.py       the copy of the model that is captured, with faster norms, residuals, attention.py and rope.py
"""
