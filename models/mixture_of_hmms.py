"""Sequences that each follow one of several HMMs: one chain whose blocks of states cannot be left."""

import ppl_hmm as ph


def mixture_of_hmms(clusters, states, emission):
    """`pi` holds the clusters' shares, times each one's own start."""
    owners = [cluster for cluster in range(clusters) for _ in range(states)]
    names = [f"{cluster}.{state}" for cluster in range(clusters) for state in range(states)]
    return ph.HMM(names, A=[[None if i == j else 0 for j in owners] for i in owners], emission=emission)


def memberships(model, data, params, clusters):
    """(sequences, clusters): the chance that each sequence belongs to each."""
    return [part.probs[0].reshape(clusters, -1).sum(1) for part in ph.smooth(model, data, params)]
