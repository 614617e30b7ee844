"""Every dtype, in every argument, gives a result or raises InputError or InputTypeError."""

import datetime as dt
import random
import uuid
import warnings
import zlib
from decimal import Decimal
from fractions import Fraction
from functools import partial

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import betahat as bh

ROW_COUNT = 24


def convert_values(convert, integers):
    return [None if value is None else convert(value) for value in integers]


CONVERTERS = {
    "int": int,
    "huge int": lambda i: 10**30 + i,
    "float": lambda i: i / 4,
    "bool": lambda i: i % 2 == 0,
    "text": "L{:02}".format,
    "bytes": lambda i: b"L%02d" % i,
    "decimal": Decimal,
    "fraction": lambda i: Fraction(i, 3),
    "complex": lambda i: complex(i, 1),
    "date": lambda i: dt.date(2020, 1, 1 + i),
    "datetime": lambda i: dt.datetime(2020, 1, 1, i),
    "aware datetime": lambda i: dt.datetime(2020, 1, 1, i, tzinfo=dt.UTC),
    "time": dt.time,
    "duration": dt.timedelta,
    "uuid": lambda i: uuid.UUID(int=i),
    "list": lambda i: [i, i],
    "ragged list": lambda i: [i] * (i % 3),
    "tuple": lambda i: (i, "a"),
    "array": lambda i: np.arange(2) + i,
    "dict": lambda i: {"a": i},
    "pairs": lambda i: [("a", i)],
    "interval": lambda i: pa.MonthDayNano([0, i, 0]),
    "mixed": lambda i: i if i % 2 else f"L{i}",
    "object": lambda i: object(),
    "null": lambda i: None,
}
NUMPY_DTYPES = {
    "int": ">i2 >i8 >u8 u1 >M8[s] M8[M] M8[as] M8[10s] >m8[ns] m8[Y]",
    "float": ">f4 >f8 f2 g c16",
    "text": "U3 >U3 T",
    "bytes": "S3 V3",
    "tuple": "i4,U1",
}
PANDAS_DTYPES = {
    "int": ["Int8", "UInt64", "category", "Sparse[float]"],
    "float": ["Float32", "category"],
    "bool": ["boolean", "category"],
    "text": ["str", "string[python]", "category"],
    "date": ["period[D]", "category"],
    "aware datetime": ["datetime64[ns, Asia/Tokyo]", "category"],
    "duration": ["timedelta64[s]", "category"],
    "mixed": ["category"],
    "tuple": ["category"],
}
POLARS_DTYPES = {
    "int": [pl.UInt8, pl.Int128, pl.UInt128, pl.Object],
    "huge int": [pl.Int128],
    "float": [pl.Float16, pl.Float32],
    "bool": [pl.Boolean],
    "text": [pl.String, pl.Categorical, pl.Enum([f"L{i:02}" for i in range(24)]), pl.Object],
    "bytes": [pl.Binary],
    "decimal": [pl.Decimal(9, 2)],
    "date": [pl.Date],
    "aware datetime": [pl.Datetime("ns", "UTC")],
    "time": [pl.Time],
    "duration": [pl.Duration("ms")],
    "uuid": [pl.Object],
    "object": [pl.Object],
    "list": [pl.List(pl.Int64), pl.Array(pl.Int64, 2)],
    "dict": [pl.Struct({"a": pl.Int64})],
    "null": [pl.Null, pl.String],
}
ARROW_TYPES = {
    "int": [pa.uint64(), pa.time64("ns"), pa.run_end_encoded(pa.int32(), pa.int64())],
    "float": [pa.float16(), pa.float32()],
    "bool": [pa.bool_()],
    "text": [pa.string(), pa.large_string(), pa.string_view(), pa.json_()],
    "bytes": [pa.binary(), pa.binary(3), pa.binary_view()],
    "decimal": [pa.decimal32(5, 1), pa.decimal64(12, 1), pa.decimal128(9), pa.decimal256(50)],
    "date": [pa.date32(), pa.date64()],
    "aware datetime": [pa.timestamp("s", "Asia/Tokyo"), pa.timestamp("ns", "+01:00")],
    "time": [pa.time32("s"), pa.time64("us")],
    "duration": [pa.duration("s"), pa.duration("ns")],
    "interval": [pa.month_day_nano_interval()],
    "list": [pa.list_(pa.int64()), pa.list_(pa.int64(), 2), pa.large_list_view(pa.int64())],
    "dict": [pa.struct({"a": pa.int64()})],
    "pairs": [pa.map_(pa.string(), pa.int64())],
    "null": [pa.null(), pa.string()],
}
DUCKDB_EXPRESSIONS = [
    "to_days(i)",
    "to_months(i)",
    "i::HUGEINT",
    "i::UHUGEINT",
    "i::DECIMAL(4, 1)",
    "i::BIT",
    "i::BIGNUM",
    "make_time(i, 0, 0)",
    "make_time(i, 0, 0)::TIMETZ",
    "to_timestamp(i)",
    "[i]",
    "{'a': i}",
    "md5(i::TEXT)::UUID",
    "i::TEXT::BLOB",
    "union_value(a := i)",
    "NULL",
    "['a', 'b'][i % 2 + 1]::ENUM('b', 'a')",
]


def make_dictionary_column(values, arrow_type, is_ordered):
    """Return two chunks, each with its own dictionary, which contains any nulls."""
    indices = pa.array(range(len(values) // 2), pa.int8())
    return pa.chunked_array(
        pa.DictionaryArray.from_arrays(indices, pa.array(part, arrow_type), ordered=is_ordered)
        for part in (values[: len(indices)], values[len(indices) :])
    )


def make_numpy_column(values, dtype):
    """Return an array in which None and other false values are replaced by the first value."""
    return np.array([value or values[0] for value in values], dtype)


def make_binned_column(values):
    return pd.cut(np.array(values, float), 3)


def make_chunked_column(values, arrow_type):
    return pa.chunked_array([values[:5], values[5:]], arrow_type)


def make_pandas_arrow_column(values, arrow_type):
    return pd.arrays.ArrowExtensionArray(pa.array(values, arrow_type))


def make_pandas_dictionary_column(values, arrow_type):
    column = make_dictionary_column(values, arrow_type, is_ordered=False)
    return pd.arrays.ArrowExtensionArray(column)


def generate_column_factories():
    """Yield the table factory, value kind, dtype and column factory of each test case."""
    for kind in CONVERTERS:
        yield dict, kind, "list", list
        yield pd.DataFrame, kind, "object", partial(pd.Series, dtype=object)
    for kind, dtypes in NUMPY_DTYPES.items():
        for dtype in dtypes.split():
            yield dict, kind, dtype, partial(make_numpy_column, dtype=dtype)
    yield pd.DataFrame, "float", ">f8", lambda values: pd.Series(np.array(values, ">f8"))
    yield pd.DataFrame, "float", "cut", make_binned_column
    yield pd.DataFrame, "float", "interval", lambda values: pd.array([*make_binned_column(values)])
    for kind, dtypes in PANDAS_DTYPES.items():
        for dtype in dtypes:
            yield pd.DataFrame, kind, dtype, partial(pd.Series, dtype=dtype)
    for kind, dtypes in POLARS_DTYPES.items():
        for dtype in dtypes:
            yield pl.DataFrame, kind, dtype, partial(pl.Series, dtype=dtype)
    for kind, arrow_types in ARROW_TYPES.items():
        for arrow_type in arrow_types:
            for make_table, prefix, make_column in (
                (pa.table, "", make_chunked_column),
                (pd.DataFrame, "", make_pandas_arrow_column),
                (pa.table, "ordered ", partial(make_dictionary_column, is_ordered=True)),
                (pd.DataFrame, "dictionary ", make_pandas_dictionary_column),
            ):
                dtype = f"{prefix}{arrow_type}"
                yield make_table, kind, dtype, partial(make_column, arrow_type=arrow_type)


def call_fit_methods(fit, data):
    fit.tidy()
    fit.summary()
    fit.predict(data)


def call_fits_methods(fits):
    fits.tidy()
    fits.to_frame()
    repr(fits)


def fit_by_external_key(make_table, data):
    """Fit a table from `make_table` by a key that remains in the library of `data`."""
    table = make_table({name: np.asarray(data[name]) for name in ("y", "x")})
    call_fits_methods(bh.ols_by("y ~ x", table, by=data["v"]))


STREAMABLE_CALLS = {
    "response": lambda data: bh.ols("v ~ x", data),
    "regressor": lambda data: bh.ols("y ~ v", data).tidy(),
    "category": lambda data: bh.ols("y ~ C(v)", data).tidy(),
    "expression": lambda data: bh.ols("y ~ I(v * 2)", data),
    "lag": lambda data: bh.ols("y ~ lag(v)", data),
    "weights": lambda data: bh.ols("y ~ x", data, weights="v"),
    "cluster": lambda data: bh.ols("y ~ x", data, cov=bh.Cluster("v")).summary(),
}
CALLS = STREAMABLE_CALLS | {
    "predict": lambda data: call_fit_methods(bh.ols("y ~ C(v)", data), data),
    "X": lambda data: bh.ols(data["y"], data["v"]),
    "absorb": lambda data: call_fit_methods(bh.ols("y ~ x", data, absorb="v"), data),
    "by": lambda data: call_fits_methods(bh.ols_by("y ~ x", data, by="v")),
    "by column": lambda data: bh.ols_by(data["y"], data["x"], by=data["v"]).tidy(),
    "by in pandas": lambda data: fit_by_external_key(pd.DataFrame, data),
    "by in polars": lambda data: fit_by_external_key(pl.DataFrame, data),
    "by in pyarrow": lambda data: fit_by_external_key(pa.table, data),
    "by predict": lambda data: bh.ols_by("y ~ x", data, by="v").predict(data),
    "lag by": lambda data: bh.ols("y ~ lag(x, by=v)", data),
    "time": lambda data: bh.ols("y ~ lag(x)", data, time="v").summary(),
    "time column": lambda data: bh.ols("y ~ trend()", data, time=data["v"]),
    "rolling by": lambda data: call_fits_methods(bh.rolling("y ~ x", data, window=4, by="v")),
    "rolling time": lambda data: call_fits_methods(bh.rolling("y ~ x", data, window=4, time="v")),
    "fama_macbeth": lambda data: bh.fama_macbeth("y ~ x", data, by="v").summary(),
    "accumulator": lambda data: bh.Accumulator("y ~ C(v)").update(data).update(data).fit(),
}


def make_samples(seed_text):
    """Return (y and x columns, integers) for distinct, repeated and partly null integers."""
    rng = np.random.default_rng(zlib.crc32(seed_text.encode()))
    columns = {"y": rng.standard_normal(ROW_COUNT), "x": rng.standard_normal(ROW_COUNT)}
    distinct = rng.permutation(ROW_COUNT).tolist()
    repeated = [1 + value % 4 for value in distinct]
    with_nulls = [None if index in (3, 17) else value for index, value in enumerate(repeated)]
    return [(columns, integers) for integers in (distinct, repeated, with_nulls)]


def collect_unexpected_exceptions(calls, data):
    """Return, by call name, each exception other than InputError and InputTypeError."""
    exceptions = {}
    for name, call in calls.items():
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            try:
                call(data)
            except bh.InputError, bh.InputTypeError:
                pass
            except Exception as error:
                exceptions[name] = repr(error)
    return exceptions


@pytest.mark.parametrize(
    ("make_table", "kind", "make_column"),
    [
        pytest.param(
            table, kind, factory, id=f"{table.__module__.split('.')[0]}-{kind}-{dtype}"[:70]
        )
        for table, kind, dtype, factory in generate_column_factories()
    ],
)
def test_in_memory_dtypes_raise_only_input_errors(make_table, kind, make_column, request):
    """Each call runs on one of the three samples, chosen by a seed."""
    exceptions = {}
    call_names = list(CALLS)
    seed = f"test_in_memory_dtypes[{request.node.callspec.id}]"
    random.Random(seed).shuffle(call_names)
    for index, (columns, integers) in enumerate(make_samples(kind)):
        data = make_table(columns | {"v": make_column(convert_values(CONVERTERS[kind], integers))})
        calls = {name: CALLS[name] for name in call_names[index::3]}
        exceptions |= collect_unexpected_exceptions(calls, data)
        if make_table is pl.DataFrame:
            exceptions |= collect_unexpected_exceptions(STREAMABLE_CALLS, data.lazy())
    assert exceptions == {}


@pytest.mark.parametrize("expression", DUCKDB_EXPRESSIONS)
def test_duckdb_types_raise_only_input_errors(expression):
    exceptions = {}
    with duckdb.connect() as connection:
        for columns, integers in make_samples(expression):
            source = connection.from_arrow(pa.table(columns | {"i": pa.array(integers, "int32")}))
            relation = source.project(f"y, x, {expression} AS v")
            exceptions |= collect_unexpected_exceptions(STREAMABLE_CALLS, relation)
    assert exceptions == {}


@pytest.mark.parametrize(
    "value",
    [
        pl.col("g"),
        [pl.col("g"), pl.col("x")],
        pd.col("g"),
        pc.field("g"),
        3,
        2.5,
        True,
        len,
        {"g"},
        {"g": 1},
        [],
        [1.0, 2.0],
        ["g", None],
        [["g"]],
        [[1, 2], [3]],
        b"g",
        iter("g"),
        slice(2),
        np.array(1),
        np.ones((ROW_COUNT, 2)),
        pd.Grouper(key="g"),
        pl.LazyFrame({"g": 1}),
        pd.MultiIndex.from_arrays([[1, 2] * 12, [1, 2, 3] * 8]),
        pl.DataFrame(),
        pa.scalar(1),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame])
def test_non_column_arguments_raise_only_input_errors(value, make_table):
    columns, integers = make_samples("arguments")[1]
    calls = {
        "weights": lambda data: bh.ols("y ~ C(g)", data, weights=value),
        "accumulator": lambda data: bh.Accumulator("y ~ C(g)").update(data, weights=value),
        "time": lambda data: bh.ols("y ~ lag(x)", data, time=value),
        "absorb": lambda data: bh.ols("y ~ x", data, absorb=value),
        "cluster": lambda data: bh.ols("y ~ x", data, cov=bh.Cluster(value)),
        "with_cov": lambda data: bh.ols("y ~ x", data).with_cov(bh.Cluster(value)),
        "by": lambda data: bh.ols_by("y ~ x", data, by=value),
        "rolling": lambda data: bh.rolling("y ~ x", data, window=4, by=value),
        "response": lambda data: bh.ols(value, data["x"]),
        "regressors": lambda data: bh.ols(data["y"], value),
    }
    assert collect_unexpected_exceptions(calls, make_table(columns | {"g": integers})) == {}
