"""Writes with experts and matrices spread over four devices, and prints what test_sharding.py checks.

JAX's number of devices is fixed when it starts, so this is a process of its own.
"""

import dataclasses
import json

import jax
import numpy as np

from marin.generate.requests import Request
from marin.model import Kernels
from marin.model.sharding import parameter_specs
from tests.generate.toys import VOCABULARY, gap_to_a_full_pass, random_ids, text_model
from tests.model.toys import toy_shape

jax.config.update("jax_num_cpu_devices", 4)
# With 6 experts the mesh is 2 x 2. Training with these kernels would drop, since the bias sends all to one device.
model = text_model(toy_shape(vocab_size=VOCABULARY, context=32, layers=1), Kernels(exchange="fixed", capacity_factor=1))
with jax.set_mesh(model._mesh):
    lopsided = dataclasses.replace(model.network, bias=np.float32([[9, 9, 9, 0, 0, 0]]))
    model.network = jax.device_put(lopsided, parameter_specs(lopsided))
sampler = model.sampler(slots=8)
requests = [Request(random_ids(n), max_tokens=5, top_logprobs=20, end_ids=()) for n in (20, 20, 1, 9, 27, 3, 3, 18, 2)]
together = sampler.run(requests)
gap = max(gap_to_a_full_pass(model, completion) for completion in together)
as_alone = all(vars(*sampler.run([each.request])) == vars(each) for each in together)
print(json.dumps({"gap": float(gap), "as_alone": as_alone}))
