"""The forms in which data arrive: each is read as meant, or refused with the cause and the remedy."""

import io
from collections import deque
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import ppl_hmm as ph
from tests.support.common import COUNTS, GAUSSIAN, PLANE, WEATHER, M

NAN = np.nan
SCALAR = pytest.mark.parametrize("model", [M, COUNTS, GAUSSIAN], ids=["symbols", "counts", "normal"])
WORDS = ph.HMM(2)


def assert_read_as(model, data, plain):
    assert_allclose(ph.forward(model, data), ph.forward(model, plain), rtol=1e-12, equal_nan=False)


def read_only(values):
    return np.frombuffer(np.array(values).tobytes(), np.array(values).dtype)


@SCALAR
def test_one_sequence(model):
    seen = [0, 2, 1]
    for data in [
        *(kind(seen) for kind in (tuple, deque, iter, pd.Index, pd.Categorical, pd.DataFrame, np.ma.array, read_only)),
        *(pd.Series(seen, dtype=dtype) for dtype in ("Int8", "Float64", "category", object, "string")),
        *(np.array(seen, dtype) for dtype in (">i4", ">f8", "u8", object, str)),
        np.array([1, 9, 2, 9, 0])[::-2],
        np.array([seen, seen]).T[:, :1],
        torch.tensor([0.0, 2, 1], requires_grad=True),
        torch.tensor(seen, dtype=torch.bfloat16),
        list(torch.tensor(seen)),
        [" 0", "2.0 ", 1],
        [Decimal(0), 2.0, np.int8(1)],
        "021",
    ]:
        assert_read_as(model, data, seen)


@SCALAR
def test_missing_values(model):
    for data in [
        *([0, gap, 2] for gap in (None, pd.NA, pd.NaT, np.ma.masked, "", "  ")),
        *(pd.Series([0, None, 2], dtype=dtype) for dtype in ("Int64", "Float32", "category", "string", object)),
        *(np.ma.array([0, 99, 2], dtype, mask=[0, 1, 0]) for dtype in (int, float, str)),
        torch.tensor([0, NAN, 2]),
        pd.read_csv(io.StringIO("y\n0\n\n2\n"), skip_blank_lines=False),
    ]:
        assert_read_as(model, data, [0, NAN, 2])
    assert_allclose(ph.log_likelihood(model, [None, None]), 0, atol=1e-15)


@SCALAR
def test_several_sequences(model):
    plain, padded = [[0, 2, 1], [2]], np.array([[0, 2, 1], [2, -1, -1]])
    frame = pd.DataFrame({"id": list("babb"), "y": [0, 2, 2, 1]})
    for data in [
        *([kind(part) for part in plain] for kind in (np.array, torch.tensor, pd.Series, pd.DataFrame, np.ma.array)),
        [np.array([[0], [2], [1]]), np.array([[2]])],
        [np.array(plain[0], np.uint8), [], [2.0]],
        [[], ["0", "2", "1"], pd.Series([2])],
        [np.array(plain[0]).astype(str), np.array([2])],
        [np.array([0, 2, 1]), np.array([[2]])],
        [torch.tensor(plain[0]), torch.tensor([2.0], requires_grad=True)],
        [pd.Series(plain[0], dtype="Int8"), pd.Series([], dtype=object), pd.Series(["2"])],
        [pd.DataFrame({"y": plain[0]}), pd.DataFrame({"y": ["2"]})],
        tuple(plain),
        map(np.array, plain),
        dict(enumerate(plain)).values(),
        pd.Series(plain),
        np.array(plain, object),
        ph.Sequences([0, 2, 1, 2], lengths=[3, 0, 1]),
        ph.Sequences(np.array([[0], [2], [1], [2]]), lengths=torch.tensor([3, 1])),
        ph.Sequences(padded, lengths=[3, 1]),
        ph.Sequences(frame, by="id"),
        ph.Sequences(frame.set_index("id"), by="id"),
        ph.Sequences(frame.assign(site=1), by=["site", "id"]),
        ph.Sequences(frame["y"], by=frame["id"]),
        ph.Sequences(frame["y"], by=frame["id"][::-1]),
    ]:
        assert_read_as(model, data, plain)


@pytest.mark.parametrize("first", [1, 1.0])
@pytest.mark.parametrize("other", [2, 2.0, np.uint8(2), np.float32(2), torch.tensor(2), "2", Decimal(2), Fraction(2)])
def test_a_list_may_mix_kinds_of_number(first, other):
    expected = ph.log_likelihood(GAUSSIAN, np.array([1, 2, 0.5, 300]))
    assert ph.log_likelihood(GAUSSIAN, [first, other, 0.5, 300]) == expected
    assert ph.log_likelihood(GAUSSIAN, [first, other, 300]) == ph.log_likelihood(GAUSSIAN, np.array([1, 2, 300]))


@pytest.mark.parametrize("first", [1, 1.0])
@pytest.mark.parametrize("other", [np.complex128(1j), np.timedelta64(2, "ns"), np.datetime64(2, "ns")])
def test_a_list_of_numbers_hides_no_other_value(first, other):
    with pytest.raises(ValueError, match="expected a number"):
        ph.log_likelihood(GAUSSIAN, [first, other])


def test_rows_of_measurements():
    rows = np.array([[0, 1], [NAN, NAN], [3, 5.0]])
    for data in [
        [[0, 1], None, [3, 5]],
        [(0, 1), (None, pd.NA), ("3", " 5")],
        list(rows),
        np.asfortranarray(rows),
        torch.tensor(rows).float(),
        np.ma.masked_equal([[0, 1], [9, 9], [3, 5]], 9),
        pd.DataFrame(rows, columns=["x", "y"]).convert_dtypes(),
    ]:
        assert_read_as(PLANE, data, rows)
    for data in ([rows.tolist()] * 2, np.stack([rows, rows]), ph.Sequences([*rows.tolist()] * 2, lengths=[3, 3])):
        assert_read_as(PLANE, data, [rows, rows])


def test_several_pandas_objects_keep_their_own_indexes():
    first, second = pd.Series([0, 2], pd.Index(["x", "y"], name="day")), pd.Series([1], pd.Index(["x"], name="day"))
    for data in ([first, second], [first.to_frame(), second.to_frame()]):
        index = ph.smooth(M, data).to_frame().index
        assert index.tolist() == [(0, "x"), (0, "y"), (1, "x")] and index.names == ["sequence", "day"]


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(ph.simulate(PLANE, 50, seed=0).observations, columns=["x", "y"])
    fit = ph.fit(ph.HMM(2, emission=ph.MultivariateNormal()), frame, seed=0)
    assert_read_as(fit.model, frame[["y", "x"]], frame)
    assert_read_as(fit.model, [frame, frame[["y", "x"]]], [frame, frame])
    with pytest.raises(ValueError, match=r"columns \['x', 'y'\], got \['x', 'z'\]. Rename"):
        ph.smooth(fit.model, frame.rename(columns={"y": "z"}))


def test_the_data_are_left_as_they_were():
    for model in (M, COUNTS, GAUSSIAN):
        for data in (np.array([0, 2, 1, 1]), np.array([0, NAN, 1, 1])):
            before = data.copy()
            ph.fit(ph.HMM(2, emission=type(model.emission)()), data, seed=0)
            assert data.flags.writeable
            assert_array_equal(data, before)


def test_declared_symbols_forgive_case_and_spaces():
    assert_read_as(WEATHER, [" Walk", "SHOP\xa0", "", "clean"], ["walk", "shop", None, "clean"])
    lenient = ph.HMM(2, M.pi, M.A, ph.Categorical(M.emission.B, "acg", unknown="missing"))
    assert_read_as(lenient, "aNG", ["a", None, "g"])
    with pytest.raises(ValueError, match=r"'acg' is not one of.*\[list\(item\) for item in data\]"):
        ph.log_likelihood(lenient, ["acg", "gga"])


@pytest.mark.parametrize(
    ("data", "symbols"),
    [
        ([3.0, 1, None, 10], [1, 3, 10]),
        (["10", "9", 9, " 9.0"], [9, 10]),
        (["007", "7", "x"], ["007", "7", "x"]),
        ("to be", [" ", "b", "e", "o", "t"]),
        (["walk", " ", "shop", None], ["shop", "walk"]),
        ([True, False, None], [False, True]),
        ([(0, 1), (1, 0), (0, 1)], [(0, 1), (1, 0)]),
        (["b", 2, "a"], [2, "a", "b"]),
        ([[1, 2], ["a"]], [1, 2, "a"]),
        ([-1, 2**40], [-1, 2**40]),
        ([1, 2**70], [1, 2**70]),
        (pd.Series([2**60 + 1, None, 2**60], dtype="Int64"), [2**60, 2**60 + 1]),
    ],
)
def test_symbols_come_from_the_data_in_order(data, symbols):
    assert list(WORDS.resolve(data).emission.symbols) == symbols


def test_the_advice_on_merging_spellings_keeps_gaps():
    column = pd.Series(["walk", None, " Walk"])
    with pytest.raises(ValueError, match=r"'walk' and ' Walk' differ only in case.*merge.*keep them apart") as caught:
        WORDS.resolve(column)
    assert "column.astype('string').str.strip().str.lower()" in str(caught.value)
    assert list(WORDS.resolve(column.astype("string").str.strip().str.lower()).emission.symbols) == ["walk"]


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (M, [[0], [1, 3]], r"data, sequence 1, step 1: 3 is not one of the 3 symbols \[0, 1, 2\]. Declare"),
        (M, np.array([0, -1], np.int8), "step 1: -1 is not one of"),
        (M, np.array([2**32]), "step 0: 4294967296 is not one of"),
        (M, [0, 1.5], "step 1: 1.5 is not one of"),
        (M, [0, np.inf], "step 1: inf is not one of"),
        (M, [0, {}], "data: a symbol must be hashable"),
        (M, ["0120", "21"], r"\[list\(item\) for item in data\]"),
        (M, [(0, 1), (2, 1, 1)], r"\[list\(item\) for item in data\]"),
        (M, [], "data: expected at least one step"),
        (M, [[], []], "data: expected at least one step"),
        (M, "", "data: expected at least one step"),
        (M, 2, "data: expected a list.*got int. Put a single value in a list"),
        (M, np.int64(2), "single value 2. Put it in a list"),
        (M, None, "got NoneType"),
        (M, {0, 1}, "got set"),
        (M, {"a": [0, 1]}, "got dict"),
        (M, [[0, 1], 2], "data, sequence 1: expected a list"),
        (M, [2, [0, 1]], "data: expected a list"),
        (M, np.zeros((4, 2)), r"shape \(4, 2\) is ambiguous.*list\(np.asarray\(data\)\).*MultivariateNormal"),
        (M, np.zeros((4, 2, 2)), r"got shape \(4, 2, 2\)"),
        (WEATHER, pd.Series(["walk", "run"], ["mon", "tue"]), r"step 1 \(row 'tue'\): 'run'.*unknown=\"missing\""),
        (WORDS, ["ACGTAC", "GGTAC"], r"looks like a sequence of letters.*\[list\(item\) for item in data\]"),
        (WORDS, [(0, 1), (1, 1, 0)], "a tuple is one symbol"),
        (WORDS, np.linspace(0, 1, 50), "look like measurements.*Normal"),
        (WORDS, np.array(["walk", NAN, "shop"]), "'nan' looks like a missing value.*None"),
        (WORDS, [ph.Sequences([0]), ph.Sequences([1])], "expected symbols, got a Sequences"),
        (M, ph.Sequences([], time=[]), "data: expected at least one step"),
        (WORDS, np.arange(2**20 + 1), "1,048,577 distinct values are past the limit"),
        (WORDS, [None], "every value is missing.*symbols="),
        (COUNTS, [1, -2], "step 1: expected a count.*got -2. Use NaN"),
        (COUNTS, [1, 2.5], "step 1: expected a count.*got 2.5.*Normal"),
        (COUNTS, [1, 2.0000001], "step 1: expected a count.*got 2.0000001"),
        (GAUSSIAN, [[0], [-np.inf]], "sequence 1, step 0: expected a finite number.*got -inf. Use NaN"),
        (GAUSSIAN, ["1", "1,5"], "step 1: expected a number, got '1,5'.*decimal="),
        (GAUSSIAN, [1, "n/a"], "step 1: expected a number, got 'n/a'. Use NaN"),
        (GAUSSIAN, [1j], "step 0: expected a number"),
        (GAUSSIAN, pd.date_range("2020", periods=2), "step 0: expected a number"),
        (GAUSSIAN, [np.datetime64("2020-01-01"), None], "step 0: expected a number"),
        (PLANE, np.zeros((2, 5)), r"expected 2 values a step, got shape \(2, 5\). Steps must be the rows"),
        (PLANE, [[0, 1], [2]], r"row 1 has shape \(1,\).*None"),
        (PLANE, [np.zeros((2, 2)), np.zeros((2, 3))], "same number of values a step"),
        (ph.HMM(2, emission=ph.MultivariateNormal()), np.zeros((2, 5000)), "from 1 to 1000 values a step, got 5000"),
        (ph.HMM(2, emission=ph.Normal()), [1e-200, 3e-200], "range of 1e-140 or more.*units"),
    ],
)
def test_bad_data(model, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.resolve(data)


def test_labels():
    seen, labels = [["walk", "shop"], ["clean"]], [[None, 1], [None]]
    frame = pd.DataFrame({"id": [7, 8, 7], "y": ["walk", "clean", "shop"], "sky": ["", None, " Sun"]})
    expected = ph.Sequences(seen, labels=labels)
    assert ph.smooth(WEATHER, expected).probs[1].tolist() == [0, 1]
    for form in ([None, "sun", None], [[NAN, 1.0], None], np.array([[NAN, 1], [NAN, 9]]), pd.array([None, 1, None])):
        assert_read_as(WEATHER, ph.Sequences(seen, labels=form), expected)
    assert_read_as(WEATHER, ph.Sequences(frame, by="id", labels="sky"), expected)
    for labels in ([0, 2], [0, -1], ["rain", "fog"]):
        with pytest.raises(ValueError, match=r"labels, sequence 0, step 1: .* is not one of the states.*None"):
            ph.smooth(WEATHER, ph.Sequences(seen[0], labels=labels))


def test_as_many_steps_as_sequences_or_keys():
    expected = ph.Sequences([[0], [1]], labels=[1, None])
    assert_read_as(M, ph.Sequences([[0], [1]], labels=[[1], None]), expected)
    frame = pd.DataFrame({"site": [5, 5], "id": [1, 1], "y": [0, 1]})
    assert_read_as(M, ph.Sequences(frame, by=["site", "id"]), [0, 1])


def test_a_path_from_the_frame_follows_its_rows():
    frame = pd.DataFrame({"day": [3, 1, 2], "y": [1, 0, 2], "state": [1, 0, 0]})
    data = ph.Sequences(frame, columns="y", time="day")
    assert ph.log_joint(M, data, frame["state"]) == ph.log_joint(M, [0, 2, 1], [0, 0, 1])


def test_weights_follow_their_sequences():
    frame = pd.DataFrame({"id": ["b", "a", "b"], "y": [0, 2, 1], "n": [3, 1, 3]})
    expected = ph.log_likelihood(M, [[0, 1]] * 3 + [[2]])
    for weights in ("n", [3, 1], pd.Series([3, 1]), {"a": 1, "b": 3}, frame.groupby("id")["n"].first()):
        assert_allclose(ph.log_likelihood(M, ph.Sequences(frame, columns="y", by="id", weights=weights)), expected)
    for ids in ([1, 0, 1], [2, 1, 2]):
        numbered = frame.assign(id=ids)
        data = ph.Sequences(numbered, columns="y", by="id", weights=numbered.groupby("id")["n"].first())
        assert_allclose(ph.log_likelihood(M, data), expected)


def test_empty_rows_of_a_spreadsheet_are_dropped():
    frame = pd.read_csv(io.StringIO("id,day,y,n\na,2,1,2\n,,,\na,1,0,2\nb,1,2,1\n,,,\n"))
    data = ph.Sequences(frame, by="id", time="day", weights="n")
    assert_allclose(ph.log_likelihood(M, data), ph.log_likelihood(M, [[0, 1], [0, 1], [2]]))
    assert ph.smooth(M, data).to_frame().index.tolist() == [2, 0, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ph.fit(ph.HMM(4096), np.arange(10**4)),
        lambda: ph.HMM(100, emission=ph.MultivariateNormal()).resolve(np.eye(1000)),
    ],
)
def test_too_many_unknowns_are_refused(make):
    with pytest.raises(ValueError, match="past the limit of 33,554,432 unknown entries"):
        make()


def test_too_many_names_are_refused_before_they_are_all_read():
    for make in (ph.HMM, lambda names: ph.Categorical(symbols=names)):
        with pytest.raises(ValueError, match="more than 1,048,576 names"):
            make(range(10**12))


FRAME = pd.DataFrame({"id": ["a", "a", "b"], "y": [0, 1, 2]})


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([0, 1, 2], {"lengths": [2, 2]}, "lengths: they sum to 4, but data has 3 steps"),
        ([0, 1, 2], {"lengths": [4, -1]}, "lengths: expected a whole number"),
        ([0, 1, 2], {"lengths": [1.5, 1.5]}, "lengths: expected a whole number"),
        (np.zeros((2, 3)), {"lengths": [4, 1]}, "lengths: .*at most 3"),
        ([0, 1, 2], {"labels": [0, 1]}, r"labels: expected an entry for each step.*\[3\], got \[2\]. Use None"),
        ([[0, 1], [2]], {"labels": [[0], [1, 1]]}, r"labels: .*\[2, 1\], got \[1, 2\]"),
        ([[0, 1], [2]], {"weights": [1]}, "weights: expected one for each of the 2 sequences"),
        ([[0, 1], [2]], {"weights": [1, -1]}, "weights, sequence 1: .*0 or more.*-1"),
        ([[0, 1], [2]], {"weights": [1, None]}, "weights, sequence 1: .*nan"),
        ([[0, 1], [2]], {"weights": [0, 0]}, "not all 0"),
        (np.zeros((2, 3)), {"weights": [1, 2]}, r"If each is a sequence, pass list\(values\)"),
        ([0, 1], {"by": "id"}, "need a DataFrame"),
        ([0, 1], {"gaps": "missing"}, "gaps: .*together with time="),
        (FRAME, {"by": "ID"}, r"by: expected one column named 'ID', found 0 among \['id', 'y'\]"),
        (FRAME, {"by": "id", "lengths": [2, 1]}, "only one of them"),
        (FRAME, {"by": "id", "weights": {"a": 1, "c": 2}}, r"weights: expected the names \['a', 'b'\]"),
        (FRAME.assign(n=[1, 2, 1]), {"by": "id", "weights": "n"}, "whole sequence.*'a'.*1.0 to 2.0"),
        (FRAME.assign(id=["a", None, "b"]), {"by": "id"}, r"by: .*\(row 1\) has an observation but no"),
        (FRAME.assign(n=["x", " x", "x"]), {"by": ["id", "n"]}, "by, column 'n': 'x' and ' x' differ only"),
        (FRAME.assign(n=["x", "", "x"]), {"by": ["id", "n"]}, r"\(row 1\) has an observation but no"),
        (FRAME.assign(id=["a", "A ", "b"]), {"by": "id"}, "by, column 'id': 'a' and 'A ' differ only in case"),
    ],
)
def test_bad_sequences(values, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ph.Sequences(values, **options)


def test_truth_values_beside_numbers_stay_truth_values():
    model = ph.HMM(2, emission=ph.Independent(wet=ph.Categorical(), heat=ph.Normal()))
    frame = pd.DataFrame({"wet": [True, False, True], "heat": [1.5, 2, 3]})
    assert repr(model.resolve(ph.Sequences(frame)).coords()["wet_symbol"]) == "[False, True]"


def test_sequences_may_be_named_by_half_precision_numbers():
    frame = pd.DataFrame({"y": [1.0, 2, 3], "id": np.array([1, 1, 2], np.float16)})
    assert ph.log_likelihood(GAUSSIAN, ph.Sequences(frame, by="id")) == ph.log_likelihood(GAUSSIAN, [[1, 2], [3]])
