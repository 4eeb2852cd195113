"""How a value from a file or a flag becomes a setting."""

from treadle.recipes.load_settings import load_settings


def test_none_is_a_choice_where_a_setting_has_it_and_otherwise_turns_the_setting_off():
    settings = load_settings("writer", {"recompute": "none", "eval_rows": "none"})
    assert settings.recompute == "none"
    assert settings.eval_rows is None
    assert load_settings("writer", {"recompute": None}).recompute is None
