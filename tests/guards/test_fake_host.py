"""A host with its own tool names, no call ids and no event for a whole message gets the same guards."""

import json
import os

import pytest
from guarding import stored_calls
from support import LONG, build_log, configure, totals

import overloop


class Plain(overloop.Adapter):
    name = "plain"
    can_ask = False
    reports_messages = False

    def origin(self, payload):
        return overloop.Origin(session=payload["chat"])

    def call(self, payload):
        what = payload["what"]
        if payload["verb"] != "run":
            reading = {"role": "file-read", "effect": "read", "lines": (1, None)}
            return overloop.Call(tool="show", input={"name": what}, path=what, target=what, **reading)
        call = overloop.Call(tool="run", role="shell", input={"line": what}, command=what, target=what)
        overloop.study_shell(call, what)
        return call

    def read(self, payload):
        call = self.call(payload)
        if "said" not in payload:
            return [overloop.Event(kind="starting", call=call)]
        result = overloop.Result(status="failed" if payload["broke"] else "ok", text=payload["said"])
        result.can_be_replaced = True
        result.lines_delivered = len(payload["said"].splitlines())
        finished = overloop.Event(kind="finished", call=call, result=result)
        return [finished, overloop.Event(kind="delivered", calls=[(call, result)])]

    def reply(self, payload, decision):
        return overloop.Reply(stdout=" ".join(finding.action for finding in decision.findings))


def send(verb, what, **result):
    return overloop.respond(json.dumps({"chat": "c", "verb": verb, "what": what, **result}).encode(), Plain()).stdout


def use(verb, what, said, broke=False):
    return send(verb, what) or send(verb, what, said=said, broke=broke)


@pytest.mark.parametrize("mode", ["deny", "ask"])
def test_the_ladder(mode):
    configure(mode=mode)
    assert [use("run", "make", "no rule", True) for _ in range(6)] == ["", "", "deny", "deny", "deny", "halt"]
    assert (totals()["loops_blocked"], totals()["halts"]) == (4, 1)


def test_a_change_lifts_the_block():
    commands = ["make", "make", "make", "touch Makefile", "make"]
    assert [use("run", command, "no rule", command == "make") for command in commands] == ["", "", "deny", "", ""]


def test_overlapping_calls_each_get_their_own_result():
    assert [send("run", "./next-page") for _ in range(3)] == [""] * 3
    assert [send("run", "./next-page", said="no such page", broke=True) for _ in range(3)] == [""] * 3
    assert [use("run", "./next-page", "no such page", True) for _ in range(2)][-1] == "deny"


def test_the_rules_that_warn_are_called():
    assert [use("run", f"make -j{n}", "error: no rule", True) for n in range(4)] == ["", "", "", "warn"]


def test_reads_and_outputs(project):
    configure(dedup_tools=["show"], truncate_tools=["run"])
    (project / "a").write_text(LONG)
    assert [use("show", os.path.abspath("a"), LONG) for _ in range(3)] == ["", "deny", ""]
    assert use("run", "make", build_log(25000)) == "replace"


def test_a_look_that_is_still_running_casts_no_doubt():
    send("run", "ls")
    assert [use("run", "make", "no rule", True) for _ in range(3)] == ["", "", "deny"]


def test_a_host_may_forbid_both_notes_and_previews(monkeypatch, project):
    configure(dedup_tools=["show"], truncate_tools=["run"])
    monkeypatch.setattr(Plain, "can_dedupe", False)
    monkeypatch.setattr(Plain, "can_replace", False)
    (project / "a").write_text(LONG)
    assert [use("show", os.path.abspath("a"), LONG) for _ in range(2)] == ["", ""]
    assert use("run", "make", build_log(25000)) == ""


def test_a_blocked_call_has_no_more_events_so_those_of_a_later_attempt_are_not_its_own():
    for command in ["make", "make", "make", "touch Makefile", "make"]:
        use("run", command, "no rule", command == "make")
    assert [step.was_delivered for step in stored_calls("c")] == [True, True, False, True, True]
