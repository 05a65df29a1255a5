"""The variables of libnd4j, MXNet and HAMi."""

import pytest
from command import HEADER, MIB, devpool, replay, row

GIB = 1 << 30


def limit_of(device, **variables):
    return replay(HEADER + row("allocate", 1, 1), "--device", device, **variables).json[
        "limit_bytes"
    ]


@pytest.mark.parametrize(
    ("device", "setting", "limit"),
    [
        ("sim:1", "SD_MAX_DEVICE_BYTES=4194304", 4 * MIB),
        ("sim:1", "SD_MAX_SPECIAL_BYTES=4G", 4 * GIB),
        ("pinned", "SD_MAX_PRIMARY_BYTES=4194304", 4 * MIB),
        ("sim:1", "SD_MAX_DEVICE_BYTES=-1", 0),
        ("sim:1", "SD_MAX_DEVICE_BYTES=1G DEVPOOL_GPU_LIMIT=2G", 2 * GIB),
        ("sim:1", "CUDA_DEVICE_MEMORY_LIMIT=4GB", 4 * GIB),
        ("sim:1", "CUDA_DEVICE_MEMORY_LIMIT=0", 0),
        ("sim:1", "CUDA_DEVICE_MEMORY_LIMIT=1g CUDA_DEVICE_MEMORY_LIMIT_1=3000m", 3000 * MIB),
        ("sim:1", "CUDA_DEVICE_MEMORY_LIMIT=1g CUDA_DEVICE_MEMORY_LIMIT_1=0", GIB),
        ("sim:1", "CUDA_DEVICE_MEMORY_LIMIT_0=1g", 0),
        ("sim:1", "CUDA_DEVICE_MEMORY_LIMIT_1=1g DEVPOOL_GPU_LIMIT=2G", 2 * GIB),
        ("sim:1", "CUDA_DEVICE_MEMORY_LIMIT=1g DEVPOOL_GPU1_LIMIT=2G", 2 * GIB),
        ("sim:0", "CUDA_DEVICE_MEMORY_LIMIT=1g DEVPOOL_GPU1_LIMIT=2G", GIB),
    ],
)
def test_limits(device, setting, limit, tmp_path):
    variables = dict(pair.split("=") for pair in setting.split())
    assert limit_of(device, DEVPOOL_SIM_CARDS="2", DEVPOOL_DIR=str(tmp_path), **variables) == limit


def test_hamis_limit_is_shared_even_if_the_first_process_has_none(host):
    first = host.start(CUDA_DEVICE_MEMORY_LIMIT="0").do(f"weights {600 * MIB}")
    second = host.start(CUDA_DEVICE_MEMORY_LIMIT_0="1g")
    assert [second.ask(f"weights {size}") for size in (2 * GIB, 600 * MIB)] == [1, 1]
    first.kill()
    second.do(f"weights {GIB}")


@pytest.mark.parametrize(
    ("setting", "asked", "held"),
    [
        ("MEM_POOL_TYPE=Naive", 4097, 8192),
        ("MEM_POOL_TYPE=Naive", 5 * MIB, 6 * MIB),
        ("MEM_POOL_TYPE=Round", 9 * MIB, 16 * MIB),
        ("MEM_POOL_TYPE=Round", 33 * MIB, 48 * MIB),
        ("MEM_POOL_TYPE=Round MEM_POOL_ROUND_LINEAR_CUTOFF=26", 33 * MIB, 64 * MIB),
        ("POOL_PAGE_SIZE=65536", 1, 65536),
        ("MEM_LARGE_ALLOC_ROUND_SIZE=4194304", 5 * MIB, 8 * MIB),
    ],
)
def test_mxnets_rounding(setting, asked, held):
    variables = dict(f"MXNET_CPU_{pair}".split("=") for pair in setting.split())
    outcome = replay(HEADER + row("allocate", 1, asked), "--device", "cpu", **variables)
    assert outcome.json["peak_reserved_bytes"] == held


def test_config_shows_the_source():
    variables = {"MXNET_CPU_PINNED_MEM_POOL_TYPE": "Unpooled", "CUDA_DEVICE_MEMORY_LIMIT_2": "1g"}
    options = devpool("config", "--json", **variables).json["options"]
    assert {o["name"]: (o["value"], o["source"]) for o in options if o["source"] != "default"} == {
        "DEVPOOL_PINNED_POLICY": ("unpooled", "MXNET_CPU_PINNED_MEM_POOL_TYPE"),
        "DEVPOOL_PINNED_RESERVE": ("5", "MXNET_CPU_PINNED_MEM_POOL_TYPE"),
        "DEVPOOL_GROUP": ("hami", "CUDA_DEVICE_MEMORY_LIMIT_2"),
        "DEVPOOL_GROUP_GPU2_LIMIT": ("1g", "CUDA_DEVICE_MEMORY_LIMIT_2"),
        "DEVPOOL_CONTEXT_CHARGE": ("measured", "CUDA_DEVICE_MEMORY_LIMIT_2"),
    }


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("SD_MAX_DEVICE_BYTES", "lots", "number"),
        ("CUDA_DEVICE_MEMORY_LIMIT_1", "1,5g", "comma"),
        ("MXNET_GPU_MEM_POOL_TYPE", "Fancy", "Naive|Round|Unpooled"),
        ("MXNET_GPU_MEM_POOL_ROUND_LINEAR_CUTOFF", "35", "20 to 34"),
        ("DEVPOOL_GROUP", "../x", "letters, digits"),
        ("DEVPOOL_GROUP_GPU_LIMIT", "1G", "DEVPOOL_GROUP must name"),
        ("DEVPOOL_UNIX_GROUP", "no-such-group", "no such Unix group"),
        ("DEVPOOL_WAIT", "soon", "500ms"),
    ],
)
def test_a_bad_value_names_its_variable(name, value, cause):
    error = devpool("config", status=2, **{name: value}).err
    assert f'{name}="{value}"' in error and cause in error
