import pytest

from harness.core.recording.redaction import Redactor
from harness.core.recording.secrets import Masker, secrets_in
from harness.repro.bundle import packing


def redacted(text, *unwanted):
    redactor = Redactor(Masker(["open-sesame"]), unwanted, ["12.8.4.1"])
    redactor.know("user", "max")
    redactor.know("user", "vllm")
    redactor.know("host", "Rack7.corp.example")
    redactor.learn(text)
    return redactor.text(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "tcp://10.1.2.3:29500, 10.1.2.4 and 10.1.2.3.",
            "tcp://[address-1]:29500, [address-2] and [address-1].",
        ),
        ("[::ffff:172.17.0.2]:80 [2001:db8::7]:80", "[::ffff:[address-1]]:80 [[address-2]]:80"),
        ("ether 02:42:ac:11:00:02", "ether [address-1]"),
        (
            "/home/jdoe1/x, /tmp/torchinductor_jdoe1, jdoe1_2",
            "/home/[user-1]/x, /tmp/torchinductor_[user-1], [user-1]_2",
        ),
        ("/data/max/m --max-num-seqs max_tokens", "/data/[user-1]/m --max-num-seqs max_tokens"),
        ("\x1b[1mrack7.corp.example\x1b[0m", "\x1b[1m[host-1]\x1b[0m"),
        ("dgx-3:91:91 [0] NCCL INFO on dgx-3", "[host-1]:91:91 [0] NCCL INFO on [host-1]"),
        ("remote=[ip-10-0-0-1.ec2.internal]:4", "remote=[[host-1]]:4"),
        ("https://me:pw@mirror.example/simple", "https://[masked]@[host-1]/simple"),
        ("by a.b@mail.example.", "by [email-1]."),
        (f"hf_{'a1' * 17} sk-{'b2' * 10} open-sesame", "[masked] [masked] [masked]"),
        ("GET /v1?a=1&api_sig=abc&b=2", "GET /v1?a=1&api_sig=[masked]&b=2"),
        ("Authorization: Bearer abcdef.123", "Authorization: Bearer [masked]"),
        ("'api_key': ['abc'], --hf-token xyz", "'api_key': ['[masked]'], --hf-token [masked]"),
    ],
)
def test_what_names_somebody_is_taken_out(text, expected):
    assert redacted(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "tcp://127.0.0.1:1 0.0.0.0 [::1]:2 [localhost]:3 12:30:45",
        "vllm 0.10.1.1, cublas 12.8.4.1, x==1.2.3.4, libcudnn.so.9.1.0.70, 570.86.15, 999.1.1.1",
        "c10::add at::face frame #2: 0x7f00 /site-packages/vllm/v1/core.py",
        "https://docs.vllm.ai/x https://github.com/vllm-project/vllm threading.local",
        "api_key=None, max_num_batched_tokens=8, bos_token: 1, --api-key ${KEY}",
    ],
)
def test_what_a_maintainer_needs_stays(text):
    assert redacted(text) == text


def test_secrets_by_the_names_of_variables():
    names = ("DB_PASS", "REDIS_PWD", "MYSQL_PW", "WANDB_KEY", "SSH_PASSPHRASE")
    assert secrets_in({name: name.lower() for name in names}) == {*map(str.lower, names)}
    assert secrets_in({"URL": "https://a.example/x?v=1&sig=abcd&b=2"}) == {"abcd"}
    assert secrets_in({"PWD": "/srv", "OLDPWD": "/srv", "post_pass": "fusion"}) == set()


def test_a_text_of_ones_own():
    assert redacted("/srv/Falcon-2/x", "falcon") == "/srv/[redacted-1]-2/x"


def test_a_long_log_keeps_its_start_its_error_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_ONE_LOG", 400)
    lines = [f"line {number:04}\n" for number in range(1000)]
    (tmp_path / "combined.log").write_text("".join(lines))
    kept = packing.logs_of(tmp_path, "line 0500")["combined.log"]
    assert kept.startswith("".join(lines[:10]) + "[480 lines are left out here]\n")
    assert "".join(lines[490:510]) in kept
    assert kept.endswith("".join(lines[-10:]))
    assert len(kept) < 500
