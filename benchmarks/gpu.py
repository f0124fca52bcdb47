"""Time the CUDA kernels against JAX, in float64: ``python benchmarks/gpu.py``.

JAX runs ``vmap`` of ``scan``, jitted and warm, on time-major scores that are already on the GPU. Each shape is
timed in every set-up below, and the fastest counts. A set-up that XLA has not compiled in time is named and left out.
Ours are the public functions, input checks included.
"""

import itertools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import torch
import triton

from ppl_hmm.kernels import cuda

jax.config.update("jax_enable_x64", True)

SHAPES = [(4096, 2000, 4), (4096, 2000, 16), (2048, 1000, 64), (64, 20000, 8)]  # sequences, steps, states
UNROLLS = [1, 8, 32]
PRODUCTS = {"matmul": jnp.matmul, "fused": lambda vector, matrix: (vector[:, None] * matrix).sum(0)}
ROUNDS, REPEATS = 2, 4
COMPILE_SECONDS = 120


def jax_filter(pi, A, scores, product, unroll):
    shift = jax.lax.stop_gradient(scores.max(1))
    likelihoods = jnp.exp(scores - shift[:, None])

    def step(prediction, likelihood):
        weights = prediction * likelihood
        total = weights.sum()
        return product(weights / total, A), (weights / total, total)

    _, (filtered, totals) = jax.lax.scan(step, pi, likelihoods, unroll=unroll)
    return (jnp.log(totals) + shift).sum(), filtered, likelihoods / totals[:, None]


def jax_autodiff(pi, A, scores, **setup):
    def total(pi, A, scores):
        return jax.vmap(lambda one: jax_filter(pi, A, one, **setup)[0], 1)(scores).sum()

    value, gradients = jax.value_and_grad(total, (0, 1, 2))(pi, A, scores)
    return value, *gradients


def jax_forward_backward(pi, A, scores, product, unroll):
    def one(scores):
        total, filtered, scaled = jax_filter(pi, A, scores, product, unroll)
        step = lambda beta, row: (product(beta * row, A.T), beta)  # noqa: E731
        _, beta = jax.lax.scan(step, jnp.ones_like(pi), scaled, reverse=True, unroll=unroll)
        return total, filtered, beta, beta * scaled

    totals, filtered, beta, ahead = jax.vmap(one, 1, (0, 1, 1, 1))(scores)
    return totals.sum(), ahead[0].sum(0), jnp.einsum("tni,tnj->ij", filtered[:-1], ahead[1:]), filtered * beta


def jax_viterbi(pi, A, scores, unroll):
    log_A = jnp.log(A)

    def step(best, row):
        candidates = best[:, None] + log_A
        return candidates.max(0) + row, jax.lax.argmax(candidates, 0, jnp.int32).astype(jnp.uint8)

    def one(scores):
        best, pointers = jax.lax.scan(step, jnp.log(pi) + scores[0], scores[1:], unroll=unroll)
        last = best.argmax().astype(jnp.uint8)
        first, rest = jax.lax.scan(lambda state, row: (row[state], state), last, pointers, reverse=True, unroll=unroll)
        return best.max(), jnp.concatenate([first[None], rest])

    return jax.vmap(one, 1, (0, 1))(scores)


def our_gradient(pi, A, scores, offsets):
    leaves = [leaf.detach().requires_grad_() for leaf in (pi, A, scores)]
    total = cuda.differentiable_log_likelihood(*leaves, offsets).sum()
    return total.detach(), *torch.autograd.grad(total, leaves)


def our_viterbi(*arguments):
    path, log_prob = cuda.viterbi(*arguments)
    return log_prob, path


JOBS = {
    "gradient": (
        our_gradient,
        {
            f"{route.__name__[4:]}, {name}, unroll {unroll}": partial(route, product=PRODUCTS[name], unroll=unroll)
            for route, name, unroll in itertools.product([jax_autodiff, jax_forward_backward], PRODUCTS, UNROLLS)
            if route is jax_forward_backward or (name, unroll) in [("matmul", 1), ("matmul", 8)]
        },
    ),
    "viterbi": (our_viterbi, {f"unroll {unroll}": partial(jax_viterbi, unroll=unroll) for unroll in UNROLLS}),
}


def make_problem(N, T, K):
    """A sticky chain with random scores."""
    random = {"generator": torch.Generator("cuda").manual_seed(0), "device": "cuda", "dtype": torch.float64}
    pi = torch.randn(K, **random).softmax(0)
    A = (torch.randn(K, K, **random) + 3 * torch.eye(K, device="cuda")).softmax(1)
    return pi, A, 2 * torch.randn(N * T, K, **random) - 3, T * torch.arange(N + 1, device="cuda")


def milliseconds(call, repeats=1):
    """The best of some calls in a row, each timed from the host until its results exist."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def compile_for(function, N, T, K):
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float64) for shape in [(K,), (K, K), (T, N, K)]]
    return jax.jit(function).lower(*shapes).compile()


def check_agreement(ours, theirs):
    *small, table = (torch.from_dlpack(value) for value in theirs)
    for actual, expected in zip(ours, [*small, table.transpose(0, 1).flatten(0, 1)], strict=True):
        torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=1e-8, atol=1e-9)


def compare(job, builds, N, T, K):
    next(iter(builds.values())).result()  # Plain JAX comes first, and is always waited for.
    compiled = {name: build.result() for name, build in builds.items() if build.done()}
    pi, A, scores, offsets = make_problem(N, T, K)
    time_major = scores.view(N, T, K).transpose(0, 1).contiguous()
    torch.cuda.synchronize()
    inputs = [jnp.from_dlpack(value) for value in (pi, A, time_major)]

    def our_call():
        result = JOBS[job][0](pi, A, scores, offsets)
        torch.cuda.synchronize()
        return result

    calls = {name: lambda run=run: jax.block_until_ready(run(*inputs)) for name, run in compiled.items()}
    for call in calls.values():
        check_agreement(our_call(), call())
    rounds = [[milliseconds(call, REPEATS) for call in (our_call, *calls.values())] for _ in range(ROUNDS)]
    our_time, *jax_times = map(min, zip(*rounds))
    jax_time, setup = min(zip(jax_times, calls))
    print(
        f"| {job} | {N}, {T}, {K} | {our_time:.2f} | {jax_time:.1f} | {jax_time / our_time:.1f}x | {setup} "
        f"| {jax_times[0]:.1f} | {'; '.join(sorted(builds.keys() - compiled.keys()))} |",
        flush=True,
    )
    return jax_time / our_time


def compile_all():
    """A thread for each set-up, so that one that takes minutes holds up no other."""
    pool = ThreadPoolExecutor(len(SHAPES) * sum(len(setups) for _, setups in JOBS.values()))
    builds = {
        (job, shape): {name: pool.submit(compile_for, function, *shape) for name, function in setups.items()}
        for job, (_, setups) in JOBS.items()
        for shape in SHAPES
    }
    wait([build for each in builds.values() for build in each.values()], COMPILE_SECONDS)
    return builds


def report(builds):
    print(
        f"{torch.cuda.get_device_name()}; torch {torch.__version__}, triton {triton.__version__}, jax {jax.__version__}"
    )
    print("| job | shape | ours (ms) | JAX (ms) | ratio | JAX's best set-up | plain JAX (ms) | not compiled in time |")
    print("|---" * 8 + "|", flush=True)
    for job in JOBS:
        ratios = [compare(job, builds[job, shape], *shape) for shape in SHAPES]
        print(f"{job}: least {min(ratios):.1f}x, geometric mean {statistics.geometric_mean(ratios):.1f}x", flush=True)


if __name__ == "__main__":
    report(compile_all())
    os._exit(0)  # A compilation cannot be cancelled, and a normal exit would wait for it.
