"""Small tensors do without torch's threads, and no one else notices."""

from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import torch

import ppl_hmm as ph
from ppl_hmm.chain.serial import serial_torch
from tests.support.workflow_cases import posterior_of


def test_only_the_calling_thread_is_limited_and_only_meanwhile():
    before = torch.get_num_threads()
    with serial_torch(), ThreadPoolExecutor(1) as newcomer:
        assert (torch.get_num_threads(), newcomer.submit(torch.get_num_threads).result()) == (1, before)
    assert torch.get_num_threads() == before


def test_a_block_of_draws_runs_on_one_thread():
    counts = []

    def program(values):
        counts.append(torch.get_num_threads())
        ph.hidden_chain("z", [1.0], [[1.0]], dist.Normal(pyro.sample("loc", dist.Normal(0, 1))[None], 1), obs=values)

    ph.log_likelihood(program, torch.zeros(3), posterior_of({"loc": 0.0}, {"loc": 1.0}))
    assert counts[-1] == 1
