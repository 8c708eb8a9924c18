from contextlib import closing

import pytest
from bank import Bank
from cutter import Cutter
from servers import MySql, PgBouncer, needed_program

LONG = [pytest.param(kind, marks=pytest.mark.long) for kind in ("pgbouncer", "mysql", "mariadb")]


@pytest.fixture(scope="session")
def mysql(tmp_path_factory):
    server = MySql(tmp_path_factory.mktemp("mysql"))
    yield server
    server.kill()


@pytest.fixture(scope="session")
def mariadb(tmp_path_factory):
    server = MySql(tmp_path_factory.mktemp("mariadb"), needed_program("mariadbd"))
    yield server
    server.kill()


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    pooler = PgBouncer(postgres, needed_program("pgbouncer"), sessions=6)
    pooler.url = pooler.url.replace("postgresql", "postgresql+psycopg")
    yield pooler
    pooler.kill()


def _bank(request, tmp_path):
    is_file = request.param == "sqlite"
    bank = Bank(str(tmp_path) if is_file else request.getfixturevalue(request.param).url)
    bank.kind = request.param
    bank.open_accounts(60)
    yield bank
    bank.engine.dispose()


# Sixty accounts: on each kind of database, on those with a server, and where any one will do.
bank = pytest.fixture(params=["sqlite", "postgres", *LONG], name="bank")(_bank)
served = pytest.fixture(params=["postgres", *LONG], name="served")(_bank)
pg = pytest.fixture(params=["postgres"], name="pg")(_bank)
lite = pytest.fixture(params=["sqlite"], name="lite")(_bank)


@pytest.fixture
def cutter(served):
    with closing(Cutter(served.engine.url.port)) as cutter:
        yield cutter
