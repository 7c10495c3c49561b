PYTHON ?= python3
VENV ?= .venv
TESTS ?= tests
# More than there are cores, because many tests wait for a lease, a timer or a server.
WORKERS ?= 4
BIN := $(VENV)/bin
SERVERS := .venv/servers
CONDA := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix

# Looks where tests/support/servers.py does.
installed = (for place in $(SERVERS)/bin /usr/lib/postgresql/*/bin /usr/sbin; do PATH="$$place:$$PATH"; done; \
	command -v $(1) > /dev/null)

.PHONY: demo test test-slow test-postgres lint bench freeze pins servers pgbouncer pgvector mongodb mysql mariadb chromium

demo: $(VENV)/product
	@$(BIN)/waypost demo

test: $(VENV)/tools servers
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m "not slow" $(TESTS)

test-slow: $(VENV)/tools $(VENV)/no-deps servers
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m slow $(TESTS)

# The engine's behaviour tests again, on the other store.
test-postgres: $(VENV)/engine servers
	$(BIN)/pytest -n $(WORKERS) --dist worksteal --postgres tests/runtime tests/operations tests/values/test_in_runs.py tests/memory/test_in_runs.py

lint: $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/tools servers pgvector mongodb mariadb
	$(BIN)/python benchmarks/peers/run.py
	$(BIN)/python benchmarks/safety/run.py
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/resuming.py
	$(BIN)/python benchmarks/replaying.py
	$(BIN)/python benchmarks/remembering.py
	$(BIN)/python benchmarks/graphs.py
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/fleet.py
	$(BIN)/python benchmarks/browsing.py
	$(BIN)/python benchmarks/browsing.py --postgres
	$(BIN)/python benchmarks/viewing.py
	$(BIN)/python benchmarks/premises.py
	$(BIN)/python benchmarks/matching.py
	$(BIN)/python benchmarks/racing.py

# Finds PostgreSQL or installs it. Failing both, the tests that need it skip.
servers:
	@$(call installed,postgres) || $(MAKE) $(SERVERS)/bin/postgres \
		|| echo "PostgreSQL is missing: install Debian's postgresql package, or install micromamba."

$(SERVERS)/bin/postgres:
	$(CONDA) "$(abspath $(SERVERS))" postgresql

pgvector: .venv/pgvector/bin/postgres
mongodb: .venv/mongodb/bin/mongod
mysql: .venv/mysql/bin/mysqld
mariadb: .venv/mariadb/bin/mariadbd

.venv/pgvector/bin/postgres:
	$(CONDA) "$(abspath .venv/pgvector)" postgresql pgvector

.venv/mongodb/bin/mongod:
	$(CONDA) "$(abspath .venv/mongodb)" mongodb

.venv/mysql/bin/mysqld:
	$(CONDA) "$(abspath .venv/mysql)" mysql-server=8

# Needs root, for three libraries. Debian's package is only unpacked, so that no service is installed.
.venv/mariadb/bin/mariadbd:
	apt-get update -qq
	apt-get install -qq --no-install-recommends --no-upgrade libaio1 libnuma1 liburing2
	rm -rf .venv/mariadb && mkdir -p $(@D) && cd .venv/mariadb && apt-get download -qq mariadb-server-core
	cd .venv/mariadb && dpkg-deb --extract mariadb-server-core_*.deb debian && mv debian/usr/share .
	cd .venv/mariadb && mv debian/usr/sbin/mariadbd bin && rm -r debian mariadb-server-core_*.deb

# Needs root, for two libraries. Debian's package is only unpacked, because installing it starts a service.
pgbouncer: servers
	@$(call installed,pgbouncer) || $(MAKE) $(SERVERS)/bin/pgbouncer

$(SERVERS)/bin/pgbouncer:
	apt-get update -qq
	apt-get install -qq --no-install-recommends --no-upgrade libc-ares2 libevent-2.1-7
	mkdir -p $(@D) && cd $(SERVERS) && apt-get download -qq pgbouncer
	cd $(SERVERS) && dpkg-deb --extract pgbouncer_*.deb debian && mv debian/usr/sbin/pgbouncer bin
	rm -r $(SERVERS)/debian $(SERVERS)/pgbouncer_*.deb

# Needs root on Debian, unless it is installed.
chromium:
	@command -v chromium > /dev/null || (apt-get update -qq && apt-get install -qq --no-install-recommends chromium)

# Saves the public API, and stores of a new format, for tests/released to hold later commits to.
freeze: $(VENV)/tools servers
	$(BIN)/python tests/released/save.py

# Moves every pin to its newest release.
pins:
	rm -rf $(VENV)/pins && $(PYTHON) -m venv $(VENV)/pins
	$(VENV)/pins/bin/pip install --quiet -e '.[all]' -r requirements-dev.in
	$(VENV)/pins/bin/pip freeze --exclude-editable > requirements-dev.txt
	rm -rf $(VENV)/pins

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Waypost needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/product: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c requirements-dev.txt -e .
	@touch $@

$(VENV)/tools: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -e '.[all]' -r requirements-dev.txt
	@# pip would compile on one core, and the libraries' own tests too. Some ship files that are not valid Python.
	@$(BIN)/python -m compileall -qq -j 0 -x '/site-packages/.*/tests/' $(VENV)/lib || true
	@touch $@

$(VENV)/no-deps: requirements-no-deps.txt | $(VENV)/tools
	$(BIN)/pip install --quiet --no-deps --no-compile -r requirements-no-deps.txt
	@touch $@

# Only what the tests of the engine and of saved stores need, which a new Python has long before it has all the rest.
$(VENV)/engine: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c requirements-dev.txt -e '.[postgres,blobs,encryption,langgraph]' \
		hypothesis mypy pydantic pytest pytest-timeout pytest-xdist tzdata
	@touch $@
