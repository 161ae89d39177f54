import hydra
import yaml

from tests.support.checks import one_rule
from tests.support.rule_files import loaded


def test_what_hydra_composes_and_hands_to_a_target(tmp_path):
    rules = one_rule(kind="scale", input="${name}", factor=2)
    target = {"_target_": "tests.support.rule_files.loaded", "content": "${surgery}"}
    (tmp_path / "app.yaml").write_text(yaml.dump({"name": "head", "surgery": rules, "callback": target}))
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        app = hydra.compose("app", ["surgery.rules.r.factor=3"], return_hydra_config=True)
    expected = one_rule(kind="scale", input="head", factor=3)
    assert loaded(app.surgery) == hydra.utils.instantiate(app.callback) == expected
