"""The `similar` rule: reworded calls that get nowhere."""

from support import Agent, report


def test_near_equal_calls_that_fail_in_different_ways_are_not_similar(agent):
    query = "how do I set the retry limit and timeout of this payment client library "
    errors = ["The server is over its quota", "No index has that name", "The query is too long"]
    results = [agent.call("WebSearch", {"query": f"{query}{n}"}, text, failed=True) for n, text in enumerate(errors)]
    assert [result.action for result in results] == [""] * 3


def test_similar_is_configurable(monkeypatch):
    def searches(session, count):
        agent, query = Agent(session), "how do I set the retry limit and timeout of this payment client library "
        return [agent.call("WebSearch", {"query": f"{query}{n}"}, "No results").action for n in range(count)]

    assert searches("a", 3) == ["", "", "warn"]
    assert report("incidents")["incidents"][0]["rule"] == "similar"
    for key, value in (("SIMILARITY", "off"), ("SIMILARITY_THRESHOLD", "0.99"), ("SIMILARITY_STEPS", "9")):
        with monkeypatch.context() as scoped:
            scoped.setenv("OVERLOOP_" + key, value)
            assert searches(key, 8) == [""] * 8
