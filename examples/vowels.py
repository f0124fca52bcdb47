"""Two hidden states, given only English text, find vowels and consonants. The text is Python's own manual."""

import re
from pydoc_data.topics import topics

import arviz as az
import matplotlib.pyplot as plt
import numpy as np

import ppl_hmm as ph

LETTERS = " abcdefghijklmnopqrstuvwxyz"
text = re.sub("[^a-z]+", " ", " ".join(topics[name] for name in sorted(topics)).lower())[:20_000]

model = ph.HMM(2, emission=ph.Categorical(symbols=LETTERS))
fit = ph.fit(model, text, seed=0)
print(fit, end="\n\n")

B = fit.params["B"]
vowel = int(B[:, LETTERS.index("a")].argmax())
names = ["vowel" if state == vowel else "consonant" for state in range(2)]
for state, name in enumerate(names):
    print(
        f"State {state} ({name}) prefers:",
        *[letter for letter, best in zip(LETTERS[1:], B.argmax(0)[1:]) if best == state],
    )

posterior = ph.sample_posterior(model, text, seed=0)
print("", az.summary(posterior, var_names=["pi", "A", "B"]).to_string(), "", sep="\n")

sentence = "hidden markov models find the vowels"
print(sentence)
print(
    "".join(
        names[state][0].upper() if letter != " " else " "
        for letter, state in zip(sentence, ph.viterbi(model, sentence, fit).path)
    )
)

low, middle, high = posterior.posterior["B"].quantile([0.025, 0.5, 0.975], ("chain", "draw")).to_numpy()
figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
for state, name in enumerate(names):
    errors = [middle[state] - low[state], high[state] - middle[state]]
    axes.bar(
        np.arange(len(LETTERS)) + 0.4 * state - 0.2, middle[state], 0.4, yerr=errors, label=f"state {state} ({name})"
    )
axes.set_xticks(range(len(LETTERS)), ["space", *LETTERS[1:]])
axes.set(title="What each hidden state emits: posterior medians and 95% intervals", ylabel="probability")
axes.legend(frameon=False)
figure.savefig("vowels.png", dpi=110)
print("\nSaved vowels.png")
