//! Reads and writes that reach PostgreSQL, against the same statements sent one by one.

use crate::hits::SETTINGS;
use crate::load::{self, CONNECTIONS, Load, RUN};
use crate::report::{Rounds, heading};
use crate::servers::{Cores, Postgres, ROWS, Server, VALUE_BYTES};

pub fn run(postgres: &Postgres) {
    let columns =
        ["work", "Forebay", "pgbench, 8 clients", "pgbench, 50 clients", "ratio", "target"];
    heading(
        "Keys a second from and to PostgreSQL, with everything on the same two cores",
        &columns,
    );
    let (get, set) = (load::get(VALUE_BYTES), load::set(VALUE_BYTES));
    let select = "SELECT body FROM items WHERE id = :id";
    let update = format!("UPDATE items SET body = {} WHERE id = :id", Postgres::body(VALUE_BYTES));
    let sql_route = SETTINGS
        .replace("table = 'items'", &format!("read = '{select}'"))
        .replace("columns = ['body']", "");
    let writing = format!("{SETTINGS}writes = 'through'");
    let full = SETTINGS.replace("1GiB", "32MiB");
    let cases: [(_, _, load::Exchange, _, _, _); 5] = [
        ("cold GET, depth 16", SETTINGS, &get, 16, select, Some(4.0)),
        ("cold GET into a full tier, depth 16", &full, &get, 16, select, None),
        ("cold GET on a SQL route, depth 16", &sql_route, &get, 16, select, None),
        ("durable SET, depth 1", &writing, &set, 1, &update, None),
        ("durable SET, depth 16", &writing, &set, 16, &update, None),
    ];
    for (label, settings, exchange, depth, statement, target) in cases {
        let script = format!("\\set id random(0, {ROWS} - 1)\n{statement};\n");
        let measure = |contestant| match contestant {
            0 => {
                let forebay = Server::forebay(postgres, Cores::All, settings);
                let load = Load { exchange, connections: CONNECTIONS, depth, limit: RUN };
                let rate = load.run(&forebay, load::shuffled(ROWS).into_iter()).per_second;
                assert_eq!(forebay.client().stat("local_hits"), 0, "every key was cold");
                rate
            }
            1 => postgres.pgbench(&script, 8),
            _ => postgres.pgbench(&script, CONNECTIONS),
        };
        Rounds::compare(label, target, 3, measure);
    }
}
