"""What to say about a setting that does not exist."""

from difflib import get_close_matches

from oidet.schema.catalogue import NOT_FOR_THE_TRAINER, SETTINGS, entries


def no_such_setting(key: str, command: str) -> str:
    group, _, name = key.rpartition(".")
    if group == "trainer" and name in NOT_FOR_THE_TRAINER:
        return f"{key} cannot be set: {NOT_FOR_THE_TRAINER[name]}."
    start = f"oidet {command} has no setting {key}." if entries(key) else None
    return f"{start or f'There is no setting {key}.'} {_advice(key, command)}".strip()


def not_a_flag(flag: str, command: str) -> str:
    key = flag.lstrip("-").partition("=")[0].replace("-", "_")
    advice = f"Give {key}=..." if key in _keys(command) else _advice(key, command)
    return f"There is no option {flag}; settings are written as NAME=VALUE. {advice}".strip()


def _keys(command: str) -> list[str]:
    return list(dict.fromkeys(setting.key for setting in SETTINGS if command in setting.commands))


def _advice(key: str, command: str) -> str:
    ours = [x for x in SETTINGS if command in x.commands and key in x.elsewhere]
    if ours:
        return "Here it is " + " See also ".join(f"{x.key}: {x.help}" for x in ours)
    keys, (group, _, last) = _keys(command), key.rpartition(".")
    by_end = {x.rpartition(".")[2]: x for x in sorted(keys, key=lambda x: x.startswith(group))}
    close = [by_end[last]] if last in by_end else get_close_matches(key, keys, 1, 0.8)
    close = close or [by_end[end] for end in get_close_matches(last, by_end, 1, 0.8)]
    if close:
        return f"Did you mean {close[0]}?"
    beside = [x.rpartition(".")[2] for x in keys if x.rpartition(".")[0] in (group or key, key)]
    if beside:
        return f"Under {group or key} there are {', '.join(beside)}."
    return "`oidet settings` lists them all."
