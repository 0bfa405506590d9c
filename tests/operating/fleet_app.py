"""What `procrastinate worker` is pointed at."""

import os

from procrastinate import App, PsycopgConnector

from ilmek_sql import SQLCheckpointer
from ilmek_sql.procrastinate import Fleet
from tests.operating.poison import POISON
from tests.operating.refunds import LEASE, REFUND

url = os.environ["ILMEK_DATABASE_URL"]
app = App(connector=PsycopgConnector(conninfo=url))
checkpointer = SQLCheckpointer(url, lease=LEASE)
Fleet(app, [REFUND, POISON], checkpointer, sweep=1, max_crashes=int(os.environ["MAX_CRASHES"]))
