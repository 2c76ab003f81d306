import errno
import socket

from placerd.daemon.commands.control_socket import request, serve


def test_the_socket_answers_again_after_a_shortage_of_descriptors(monkeypatch, tmp_path):
    accept, failures = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")]

    def accept_or_fail(listener):
        if failures:
            raise failures.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", accept_or_fail)
    with serve(tmp_path / "s", bytes.strip):
        assert request(tmp_path / "s", {"command": "status"}) == {"command": "status"}
    assert not failures
