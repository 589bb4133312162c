"""Works out what one agent has yet to be told."""

from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.session import Session
from kuberefit.rendezvous.parts import Part, merge_view
from kuberefit.v1.rendezvous_pb2 import View


class ViewFeed:
    """Gives a session's whole view first, and from then on the parts that have changed."""

    def __init__(self, directory: Directory, session: Session) -> None:
        self._directory, self._session = directory, session
        self._told: dict[Part, View] = {}
        self._news: dict[Part, View | None] = {}
        # None until the first view has been taken.
        self._settling: bool | None = None
        session.stale = dict.fromkeys(directory.parts_for(session))

    @property
    def has_news(self) -> bool:
        return bool(self._news) or self._settling != self._directory.settling

    def gather(self) -> bool:
        """Look at the parts that were woken. Return whether somebody waits for what is new."""
        stale, self._session.stale, urgent = self._session.stale, {}, False
        for part in stale:
            view, told = self._directory.view_of(self._session, part), self._told.get(part)
            if view == told:
                self._news.pop(part, None)
            else:
                self._news[part] = view
                urgent = urgent or _is_awaited(view or View(), told or View())
        return urgent

    def take(self) -> View | None:
        """Return the next view, if there is news."""
        self.gather()
        if not self.has_news:
            return None
        directory, news, self._news = self._directory, self._news, {}
        view = merge_view(news, directory.life, directory.settling)
        view.partial, self._settling = self._settling is not None, view.settling
        for part, content in news.items():
            if content is None:
                del self._told[part]
            else:
                self._told[part] = content
        return view


def _is_awaited(view: View, told: View) -> bool:
    """Tell whether an agent needs the change for its next step. The rest can wait for a while."""
    for instance, publisher in view.publishers.items():
        if instance not in told.publishers:
            return True
        was = told.publishers[instance]
        fields = "run_id", "unproved", "refusing", "contested", "dismissal"
        newly_leased = set(publisher.leased) - set(was.leased)
        if newly_leased or any(getattr(publisher, name) != getattr(was, name) for name in fields):
            return True
    return view.replicas != told.replicas or dict(view.store) != dict(told.store)
