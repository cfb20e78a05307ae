"""Which names and which text count as credentials. Every one here is made up."""

import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.model.secrets import is_secret_name, mask

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)

# The secret goes in place of "§".
SHAPED = [
    *("hf_§", "ghp_§", "github_pat_§", "glpat-§", "sk-proj-§", "xoxb-§", "nvapi-§", "AIza§"),
    "eyJhbGciOiJub25lIn0.§.§",
    "sent Bearer §",
    "sent Basic §==",
    "-----BEGIN RSA PRIVATE KEY-----\n[rank0]: §\n[rank0]: §\n-----END RSA PRIVATE KEY-----",
    r"'-----BEGIN PRIVATE KEY-----\n§\n§",
    "https://§@git.example.com/repo",
    "https://hooks.slack.com/services/T0/B0/§",
    'wandb.login(key="§")',
    "wandb login --relogin §",
    "invalid token: §",
]
NAMED = [
    "postgres://me:§@db.example.com:5432/runs",
    "redis://:§@cache.example.com",
    "s3://me:§/§@bucket/data",
    "https://b.example.com/x?X-Amz-Credential=§%2Fs3&X-Amz-Security-Token=§&X-Amz-Signature=§",
    "https://b.example.com/x?AWSAccessKeyId=§&Expires=1&Signature=§",
    "https://b.example.com/x?X-Goog-Credential=§&amp;X-Goog-Signature=§",
    "https://b.example.com/x?sv=2024-01-01&sp=r&sig=§%3D",
    "https://b.example.com/x?Policy=§&Signature=§&Key-Pair-Id=§",
    "AccountName=a;AccountKey=§==;EndpointSuffix=example.com",
    "Authorization: Basic §",
    "{'Authorization': 'Token §'}",
    "Cookie: theme=dark; session=§",
    *("export HF_TOKEN=§", "TORCH_NCCL_ENCRYPTION_PSK=§", "ENV WANDB_KEY §", "password: §"),
    "NCCL INFO NCCL_SOCKET_MAGIC set by environment to §.",
    *('login(token="§")', "connect(password='§ §')", 'api_key: str = "§"', 'secret="§'),
    *('os.environ["HF_TOKEN"] = "§"', 'os.environ.setdefault("HF_TOKEN", "§")'),
    *('{"client_secret": "§"}', r"{\"accessToken\": \"§\"}", "{name: HF_TOKEN, value: §}"),
    "aws_secret_access_key = §",
    "  wandb_api_key ............ §",
    *("train.py --api-key § --lr 1", "--hf-token=§", "['--password', '§']"),
    *("curl -s -u me:§ localhost", "docker login -u me -p §"),
]
LOOK_ALIKES = [
    "num_key_value_heads=8, max_tokens=512, moe_token_dispatcher_type=alltoall",
    "NUM_KEY_VALUE_HEADS=8 MAX_TOKEN=512 NCCL_IB_PKEY=0x7fff UCX_TLS=rc,sm PWD=/work",
    "--tokenizer-model /data/Llama3Tokenizer2024v2/tokenizer.model --use-auth-token --bf16",
    "eos_token='</s>', pad_token=\"[PAD]\", pad_token_id=0, time_per_token: 0.02",
    "commit 3f786850e387550fdab836ed7e6dc881de23001b",
    "comm 0x55d0c0de rank 0 nranks 8 commId 0x9f3c2a7be1d04c55 - Init START",
    "Added key: store_based_barrier_key:1 to store for rank: 0",
    "via c10d key-value store by key '0', but store->get('0') got error",
    "wait timeout after 60000ms, keys: /default_pg/0//3f786850e387550fdab836ed7e6dc881de23001b/0",
    "key=/default_pg/0//3f786850e387550fdab836ed7e6dc881de23001b/0",
    "KeyError: 'model.embed_tokens.weight'",
    'sorted(rows, key=len), get(key="loss"), ["token", "label"]',
    "NoCredentialsError: Unable to locate credentials",
    "could not refresh token: connection refused",
    'login(token=os.environ["HF_TOKEN"]), load(token=token), load(token=args.hub, auth=None)',
    'headers = {"Authorization": f"Bearer {token}"}',
    "export HF_TOKEN=$HF_TOKEN WANDB_KEY=${KEY} API_KEY=$(cat file)",
    "Bearer authentication failed, and Basic authentication is off",
    "if token == eos: token = tokens[-1]",
    "hf_hub_download, sk-learn-compatible-estimators, task-0123456789abcdef0123456789",
    "tcp://node1:29500 ssh://git@example.com/x docker://ubuntu:22.04@sha256:3f786850e387550f",
    "https://example.com:8080/models/bert@main?revision=3&download=true",
]


@pytest.mark.parametrize(
    "name",
    [
        *("HF_TOKEN", "NCCL_TOKEN_FILE", "AWS_ACCESS_KEY_ID", "WANDB_KEY", "NCCL_SOCKET_MAGIC"),
        *("GLOO_DEVICE_TRANSPORT_TCP_TLS_PKEY", "--api-key", "hf_token", "db.password", "auth"),
        *("TORCH_NCCL_ENCRYPTION_PSK", "NCCL_PLUGIN_APIKEY"),
    ],
)
def test_a_credential_is_known_by_its_name(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    ["NCCL_IB_PKEY", "VLLM_MAX_TOKENS", "moe_token_dispatcher_type", "num_key_value_heads"],
)
def test_a_setting_that_only_sounds_like_one_is_kept(name):
    assert not is_secret_name(name)


def test_each_kind_is_masked():
    long = [form.replace("§", "FAKE0" * 6) for form in SHAPED + NAMED]
    short = [form.replace("§", "FAKE0") for form in NAMED]
    assert [masked for text in long + short if "FAKE" in (masked := mask(text))] == []


def test_look_alikes_are_kept():
    assert [mask(text) for text in LOOK_ALIKES] == LOOK_ALIKES


def test_a_plain_word_is_a_secret_in_yaml_and_not_in_a_sentence():
    text = "  token: fake\nset api_key: fake\nrefused the token: expired"
    assert mask(text) == text.replace("fake", "***")


def test_only_the_secret_goes():
    text = 'get("https://b.example.com/x.tar?sp=r&sig=FAKE&v=2", token="FAKE", api_key=FAKE0)'
    assert mask(text) == text.replace("FAKE0", "***").replace("FAKE", "***")


@SEEDED
@given(
    before=st.sampled_from(LOOK_ALIKES),
    form=st.sampled_from(SHAPED + NAMED),
    tail=st.text(string.ascii_letters + string.digits, min_size=20, max_size=80),
    after=st.sampled_from(LOOK_ALIKES),
)
def test_a_secret_among_other_text_goes_whole_and_alone(before, form, tail, after):
    masked = mask(f"{before} {form.replace('§', f'FAKE0{tail}')}\n{after}")
    assert "FAKE" not in masked
    assert masked.startswith(before)
    assert masked.endswith(after)
    assert masked == mask(f"{before} {form.replace('§', 'FAKE0' * 6)}\n{after}")
    assert mask(masked) == masked


@SEEDED
@given(st.lists(st.sampled_from([*"\"'\\=: ,&?@/\n-İ", "token", "://", "KEY", "x"]), max_size=30))
def test_masking_adds_nothing_but_the_mask(pieces):
    text = "".join(pieces)
    rest = iter(text)
    assert all(character in rest for character in mask(text).replace("***", ""))
