"""The size limits of one request. Each check raises OptionError for a query that exceeds one."""

from recbole_kgil.errors import OptionError
from recbole_kgil.serving.query import AudienceQuery, ExplainQuery, RecommendQuery, ScoreQuery

MAX_BODY_BYTES = 1 << 20
MAX_K = 1000
MAX_USERS = 1000  # also the items of similar_to
MAX_ROWS = 100_000  # users times k, pairs, or fresh events
MAX_ROWS_WITH_REASONS = 10_000
MAX_RULES = 100
MAX_TOP = 1000
MAX_AUDIENCE_ITEMS = 20


def _check_limit(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise OptionError(f"{name} is {count:,}, and the limit is {limit:,}. Request fewer.")


def check_recommend_query(query: RecommendQuery) -> int:
    """Check the limits of /recommend, and return the number of lists."""
    keys = query.similar_to or query.users
    if keys is None:  # the response would name every user
        raise OptionError('Give users, history, basket or similar_to. "history": [] is anonymous.')
    _check_limit("k", query.options.k, MAX_K)
    _check_limit("The number of lists", len(keys), MAX_USERS)
    row_limit = MAX_ROWS_WITH_REASONS if query.options.reasons else MAX_ROWS
    _check_limit("The number of lists times k", len(keys) * query.options.k, row_limit)
    _check_limit("The number of filters, caps and boosts", query.rules.count, MAX_RULES)
    _check_limit("The number of fresh events and basket items", query.event_count, MAX_ROWS)
    return len(keys)


def check_audience_query(query: AudienceQuery) -> None:
    """Check the limits of /audience."""
    _check_limit("k", query.options.k, MAX_K)
    _check_limit("The number of items", len(query.items), MAX_AUDIENCE_ITEMS)
    _check_limit("The number of filters", query.rules.count, MAX_RULES)


def check_explain_query(query: ExplainQuery) -> None:
    """Check the limits of /explain."""
    check_recommend_query(query.user_query)
    _check_limit("top", query.top, MAX_TOP)


def check_score_query(query: ScoreQuery) -> int:
    """Check the limits of /score, and return the number of distinct users."""
    user_count = len(set(query.users))
    _check_limit("The number of pairs", len(query.users), MAX_ROWS)
    _check_limit("The number of users", user_count, MAX_USERS)
    return user_count
