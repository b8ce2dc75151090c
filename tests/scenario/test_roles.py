"""The keys of roles, routers and load balancing, and the combinations that are refused."""

import pytest

from harness.scenario.cases import load_cases
from harness.scenario.document import ScenarioError
from harness.scenario.identity import keys_for_journal
from harness.scenario.writing import as_yaml, keys_of

PAIR = "roles: {prefill: {}, decode: {}}\n"


@pytest.fixture
def cases(tmp_path):
    def read(text):
        (tmp_path / "pd.yaml").write_text(f"model: tiny-moe\n{text}")
        return load_cases(tmp_path / "pd.yaml")

    return read


def test_a_role_overrides_the_scenarios_keys(cases):
    (case,) = cases(
        "parallel: {tp: 2}\nargs: {max-num-seqs: 4, block-size: 32}\nenv: {A: 1}\n"
        "roles:\n"
        "  prefill: {parallel: {tp: 1}, args: {--Max_Num_Seqs: 8, block-size: null}, mode: eager}\n"
        "  decode: {parallel: {dp: 2}, replicas: 2, env: {vllm_use_v1: yes}}\n"
    )
    prefill, decode = (role.scenario for role in case.by_role)
    assert (prefill.parallel.tp, prefill.args, prefill.mode) == (1, {"max-num-seqs": 8}, "eager")
    assert (decode.parallel.tp, decode.parallel.dp, decode.mode) == (2, 2, None)
    assert decode.env == {"A": "1", "VLLM_USE_V1": "1"}
    assert (case.scenario.ranks, case.scenario.for_clients.parallel.dp) == (9, 4)
    assert {"dp", "tp", "multi_gpu"} <= {*case.marks}


def test_roles_without_keys_may_be_left_empty(cases):
    assert cases("roles:\n  prefill:\n  decode:\n") == cases(PAIR)


def test_a_default_that_a_role_writes_out_is_written_back_and_counts_in_a_digest(cases):
    text = "parallel: {tp: 2}\nroles: {prefill: {parallel: {%s: 1}}, decode: {}}"
    (one,), (other,) = cases(text % "tp"), cases(text % "dp")
    assert keys_for_journal(one.scenario) != keys_for_journal(other.scenario)
    (again,) = cases(as_yaml(keys_of(one.scenario) | {"model": None}))
    assert again.scenario.ranks == one.scenario.ranks == 3


def test_a_matrix_varies_a_roles_keys_and_the_router(cases):
    found = cases(PAIR + "matrix: {roles.decode.parallel.tp: [1, 2], router: [null, vllm-router]}")
    assert [(case.id, case.scenario.ranks) for case in found] == [
        ("pd[decode_tp1-no_router]", 2),
        ("pd[decode_tp1-vllm_router]", 2),
        ("pd[decode_tp2-no_router]", 3),
        ("pd[decode_tp2-vllm_router]", 3),
    ]


def test_a_secret_in_a_role_is_the_cases(cases):
    (case,) = cases("roles: {prefill: {env: {STORE_TOKEN: '${STORE}'}}, decode: {}}")
    assert case.scenario.secret_names == ["STORE"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("roles: {prefill: {}}", "'roles.decode' is missing"),
        ("roles: {prefil: {}, decode: {}}", "did you mean 'prefill'"),
        ("roles: {prefill: {load: {}}, decode: {}}", "the same for all roles"),
        ("roles: {prefill: {replicas: 0}, decode: {}}", "roles.prefill.replicas"),
        ("roles: {prefill: {args: {api-key: abcdefghij}}, decode: {}}", "the same for all roles"),
        (
            "roles: {prefill: {}, decode: {parallel: {ep: true}}}",
            "for the role decode, parallel.ep",
        ),
        ("roles: {prefill: {args: {tp: 2}}, decode: {}}", "contradicts parallel.tp"),
        (PAIR + "args: {kv-transfer-config: {kv_role: kv_producer}}", "the decode server a kv_pro"),
        (PAIR + "args: {kv-transfer-config: nixl}", "must be a JSON object"),
        (PAIR + "env: {VLLM_NIXL_SIDE_CHANNEL_PORT: 5600}", "differs from server to server"),
        (PAIR + "args: {distributed-executor-backend: ray}", "no Ray clusters"),
        (PAIR + "entrypoint: offline", "`roles` has no meaning"),
        (PAIR + "load: {api: embeddings}", "it has no decoder"),
        (PAIR + "requires: {gpus: 4}", "remove requires.gpus"),
        (PAIR + "fault: {kill: 1}", "write {kill: decode, rank: 1}"),
        (PAIR + "fault: {kill: decode, replica: 1}", "replicas of decode are 0 to 0"),
        (PAIR + "fault: {freeze: prefill, rank: 1}", "ranks of prefill are 0 to 0"),
        (PAIR + "fault: {kill: router}", "neither a rank nor a role"),
        (PAIR + "router: nginx", "write vllm-router, or a list"),
        (PAIR + "router: [proxy, {port}]", "{port} as a mapping; put it in quotes"),
        ("load: {command: [curl, {url}]}", "{url} as a mapping; put it in quotes"),
        (PAIR + "router: [proxy]", "not told where to listen"),
        (PAIR + "router: [proxy.py, '{port}']", "there is no file"),
        (PAIR + "router: [proxy, '{port}', '{decode_url}']", "did you mean 'decode_urls'"),
        (PAIR + "router: vllm-router\nparallel: {dp: 2}\nload: {pattern: one_rank}", "a router"),
        ("router: vllm-router", "add `roles`"),
        ("fault: {kill: prefill}", "there are no `roles`"),
        ("fault: {kill: 0, restart: true}", "goes with a role"),
        ("outputs: {reference: one_server}", "one server itself"),
        ("parallel: {load_balancing: external}", "raise parallel.dp"),
        ("parallel: {dp: 2, load_balancing: hybrid}\nnodes: 2", "at least two DP engines each"),
        ("parallel: {dp: 2, tp: 2, load_balancing: external}\nnodes: 4", "lie on one node"),
        ("parallel: {dp: 2}\nargs: {data-parallel-external-lb: true}", "load_balancing: external"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(cases, text, words):
    with pytest.raises(ScenarioError) as refusal:
        cases(text)
    assert words in str(refusal.value)
