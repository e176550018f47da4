from types import SimpleNamespace

import pytest

from ec2e.condor.schedd import connection


def failing(message):
    def call(*_):
        raise OSError(message)

    return call


@pytest.mark.parametrize(
    ("query", "complaint"),
    [(lambda *_: [], "bindings of HTCondor's own release"), (failing("it has gone"), "it has gone")],
)
def test_bindings_that_cannot_write_are_named_unless_the_schedd_is_down(monkeypatch, query, complaint):
    schedd = SimpleNamespace(edit=failing("Failed to connect to schedd."), query=query)
    monkeypatch.setattr(connection, "local_schedd", lambda: schedd)
    with pytest.raises(connection.Refused, match=complaint):
        connection.Connection(lambda: None)
