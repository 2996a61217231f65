"""Secrets stay out of everything that whynan writes, and the words of machine learning stay in."""

import os
import stat
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from whynan.probe.core.base import evidence, source
from whynan.probe.core.base.files import private_file
from whynan.probe.core.base.locations import Site
from whynan.probe.core.base.secrets import mask_command, mask_json, mask_source, mask_text
from whynan.probe.core.heal.remedy import WIDEN, Remedy

# In the tables, § marks where a secret stands.
SECRET = "Zq7madeUP41x"
posix = pytest.mark.skipif(os.name == "nt", reason="needs file modes and a shell")


@pytest.mark.parametrize(
    "command",
    [
        "train.py|--hf_token|§|--lr|3",
        "train.py|--wandb-key=§|--apiKey|§|-password|§|--key|§",
        "env|HF_TOKEN=§|PGPASSWORD=§|AWS_SECRET_ACCESS_KEY=§|ACME_KEY=§|DB_PASS=§|python",
        "train.py|db.password=§|+logger.api_key=§|MODEL.HUB_TOKEN|§",
        "train.py|--set=db.password=§",
        "bash|-c|export HF_TOKEN=§; python train.py --password '§' --token \"§\" && ls",
        'train.py|--config|{"lr": 3, "api_key": "§"}',
        "python|-c|import hub; hub.login('§')",
        "train.py|--db|postgresql://me:§@db.example/runs|redis://:§@cache:6379|https://§@git.example/a",
        "train.py|https://b.example/x?X-Amz-Credential=§&X-Amz-Expires=60&X-Amz-Signature=§",
        "train.py|https://b.example/x?sv=2&sig=§|https://b.example/?key=§#top",
        "curl|-H|Authorization: Bearer §|-H|X-Api-Key: §|-u|me:§",
        "sshpass|-p|§|ssh|-v|box",
        "bash|-c|wandb login § && docker login -u me -p § hub",
    ],
)
def test_command_is_masked(command):
    assert mask_command(command.replace("§", SECRET).split("|")) == command.replace("§", "***").split("|")


@pytest.mark.parametrize("password", ["two words", "123456", "it's", "p@ss/w:rd&x", "-dash", "letmein"])
def test_password_is_masked_whatever_it_looks_like(password):
    words = ["--password", password, f"db.password={password}"]
    assert mask_command(words) == ["--password", "***", "db.password=***"]


def test_ordinary_command_is_left_alone():
    words = (
        "python -u train.py --max_tokens 512 --tokenizer gpt2 --label_key label --pad_token <pad> --eos_token_id 2 "
        "--key layer1.weight --token_dropout 0.1 --password-file /run/pw --use_auth_token --second_pass greedy "
        "--hf_token --mask_token MASK model.num_key_value_heads=8 TOKENIZERS_PARALLELISM=false -p 8 --author me "
        "http://localhost:8080/a@b ssh://git@git.example/a --model sk-learn-baseline-model hf_hub_download"
    )
    assert mask_command(words.split()) == words.split()
    assert mask_text(words) == words


@pytest.mark.parametrize(
    "code",
    [
        'API_KEY = "§"',
        "self.password: str = '§'",
        'URL, TOKEN, NAME = "https://db.example", "§", "resnet"',
        '(user, password) = ("me", "§")',
        'client = Client(name="a", api_key="§", region="eu")',
        '    x, token="§", name="resnet",',
        'config = {"lr": "auto", "secret": "§", "x": {"hf_token": b"§"}}',
        '    "password": "§",',
        'os.environ["X_TOKEN"] = "§"',
        'os.environ.setdefault("WANDB_API_KEY", "§")',
        'TOKEN = os.getenv("HF_TOKEN", "§")',
        'token = args.token or "§"',
        'login("§"); name = "resnet"',
        'wandb.login(key="§", host="https://wandb.example")',
        'get(url, auth=("§", "§"), headers={"Authorization": "§"})',
        'parser.add_argument("--token", "-t", default="§", help="for the hub")',
        'run(["upload", "--token", "§", "--name", "resnet"])',
        'os.system("upload --token § model")',
        'def connect(host="db", password="§"):',
        'if password == "§": mode = "train"',
        'set_api_key("§")',
        "y = x.log()  # password: §",
        "# my token is §",
        "# the old api key § expired",
        '# password, user = "§", "me"',
        'API_KEY = (\n    "§"\n    "§"\n)\nname = "resnet"',
        'login(\n    # the hub\n    "§",\n)',
        'SECRET = """\n§\n§\n"""',
        'engine = connect(f"mysql://{user}:§@{host}/runs")',
    ],
)
def test_source_is_masked(code):
    masked = code.replace("§", "***")
    assert mask_source(code.replace("§", SECRET)) == masked
    assert mask_source(masked) == masked


@pytest.mark.parametrize(
    "code",
    [
        'tokenizer = load("gpt2", pad_token="<pad>", eos_token="END", max_tokens=512)',
        "key = self.k_proj(x)",
        'best = sorted(runs, key=lambda run: run["loss"])',
        "key, subkey = jax.random.split(jax.random.key(0))",
        'key = "encoder.layer1.weight"',
        'LABEL_KEY, token = "label", "[CLS]"',
        'token = torch.einsum("bd,dk->bk", x, w)',
        'API_KEY = os.environ["OPENAI_API_KEY"]',
        'password = os.getenv("DB_PASSWORD")',
        "login(token=args.token)",
        'headers = f"Bearer {token}"',
        'for name in ("query", "key", "value"): print("a name")',
        'if token == "the": kind = "article"',
        "scores = query @ key.T  # the key is transposed, one row per token",
        'url = f"mysql://{user}:{password}@{host}"',
        "x = design_input(logits['signal'], 'mean')",
    ],
)
def test_ordinary_source_is_left_alone(code):
    assert mask_source(code) == code


@pytest.mark.parametrize(
    "shape",
    [
        "hf_" + "aB3" * 11,
        "sk-proj-" + "aB3" * 9,
        "ghp_" + "aB3" * 12,
        "AKIA" + "AB34" * 4,
        "eyJ" + "aB3" * 4 + ".eyJhIjox.c2ln",
    ],
)
def test_known_shape_needs_no_name(shape):
    assert mask_text(f"401 for {shape}, giving up") == "401 for ***, giving up"
    assert mask_source(f'x = f("{shape}")') == 'x = f("***")'


@pytest.mark.parametrize(
    "text",
    [
        "Namespace(lr=0.1, hf_token='§', fp16=True)",
        "step 3 loss nan api_key=§ tokens: 512 ms/token: 2.5",
        "  wandb_key ........ §",
        "OSError: can't reach me:§@db.example with password '§'",
        'sent "{\\"token\\": \\"§\\"}"',
        '{"loss": NaN, "password": "§',
        '  File "train.py", line 3\n    login("§")\nValueError: it\'s refused',
    ],
)
def test_text_is_masked(text):
    assert mask_text(text.replace("§", SECRET)) == text.replace("§", "***")


def test_private_key_is_masked_line_by_line():
    text = "-----BEGIN PRIVATE KEY-----\n{0}\n{0}\n-----END PRIVATE KEY-----"
    assert mask_text(text.format(SECRET * 5)) == text.format("***")


PIECES = ["token", "password", "--key", "login", SECRET, "://", '"""', *" \n\t=:,;#@?&\\\"'()[]{}a1"]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_masking_keeps_the_lines(text):
    assert mask_source(text).count("\n") == mask_text(text).count("\n") == text.count("\n")


@pytest.mark.parametrize(
    "unit",
    ["a", " ", "a.", "key=", "key ", "key='", "token=1,", "://a:", "eyJ", "eyJ-", "sk-", "\\'", "'\"", "(", "a,", "(a,",
     "#", "login ", "password=a.", "password=(", "a'", 'key=\\"', "key=a(", "a:"],
)  # fmt: skip
def test_long_line_takes_linear_time(unit):
    def seconds(length):
        text, started = "token '" + unit * (length // len(unit)) + ")" * (length // 4), time.process_time()
        mask_text(text), mask_source(text), mask_command([text])
        return time.process_time() - started

    assert seconds(60_000) < 50 * seconds(6_000) + 0.1


def test_secret_of_the_command_or_the_environment_is_masked_without_its_name(monkeypatch):
    history = {"loss": [1.0]}
    report = mask_json({"command": ["--token", SECRET], "notes": [f"{SECRET} was refused"], "history": history})
    assert report == {"command": ["--token", "***"], "notes": ["*** was refused"], "history": history}
    assert report["history"] is history
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setenv("DB_PASSWORD", "overflow")
    assert evidence.masked({"cause": "overflow", "detail": f"no {SECRET}"}) == {"cause": "overflow", "detail": "no ***"}


def test_remedy_matches_its_line_after_masking(tmp_path):
    def site_in(folder, token, op="exp"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.py").write_text(f'y = f(x, token="{token}").{op}()\n')
        return Site(str(tmp_path / folder / "a.py"), 1, "forward")

    site = site_in("first", SECRET)
    remedy = Remedy(WIDEN, "torch", dtype="float32", file="a.py", function="forward", source=source.text_of(site))
    assert remedy.source == 'y = f(x, token="***").exp()'
    assert remedy.covers(site) and remedy.covers(site_in("rotated", "another"))
    assert not remedy.covers(site_in("edited", SECRET, "log"))


@posix
def test_private_file_is_private_from_the_start_and_whole_or_absent(tmp_path):
    path = tmp_path / "weights"
    with private_file(str(path)) as file:
        file.write(b"good")
        assert [stat.S_IMODE(draft.stat().st_mode) for draft in tmp_path.iterdir()] == [0o600]
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), private_file(str(path)) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"good")
