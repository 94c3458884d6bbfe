"""Test the log of revised decisions. tests/runtime/losses/ checks that the revisions give the right results."""

import logging

import losses

LOGGER = "stagewise.runtime.calls.decisions"


def test_each_revision_is_logged(caplog):
    paths = [losses.focal, losses.grpo]
    model = losses.Model(lambda out, target: paths[target["path"]](out, target), losses.PLACES[0])

    def logged_for(path):
        caplog.clear()
        x, target = losses.batch()
        model.check(pipe, x, target | {"path": path})
        return [record.getMessage() for record in caplog.records if record.name == LOGGER]

    with caplog.at_level(logging.INFO, LOGGER), model.pipeline(microbatches=4) as pipe:
        assert logged_for(0) == []
        assert "after UnprobedPath(0), and has probed it again" in logged_for(1)[0]
        assert logged_for(1) == []
        assert "tries one that has held for an earlier batch" in logged_for(0)[0]
