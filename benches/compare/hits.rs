//! GETs of cached keys, per CPU-second of the server.

use crate::load::{self, CONNECTIONS, Load, NO_LIMIT, RUN};
use crate::report::{Rounds, heading};
use crate::servers::{Cores, Postgres, ROWS, Server, VALUE_BYTES};

pub const SETTINGS: &str = "
    [cache]
    memory = '1GiB'
    [[route]]
    key = 'item:{id}'
    table = 'items'
    columns = ['body']
    ttl = '1h'
";

pub fn run(postgres: &Postgres) {
    let mut servers = vec![Server::forebay(postgres, Cores::Server, SETTINGS)];
    servers.extend(Server::peers(Cores::Server));
    Cores::Client.move_here();
    let (get, set) = (load::get(VALUE_BYTES), load::set(VALUE_BYTES));
    let pipelined =
        |exchange| Load { exchange, connections: CONNECTIONS, depth: 64, limit: NO_LIMIT };
    let mut sizes = String::new();
    for (index, server) in servers.iter().enumerate() {
        let idle = server.memory_bytes("VmRSS");
        pipelined(if index == 0 { &get } else { &set }).run(server, 0..ROWS);
        pipelined(&get).run(server, 0..ROWS);
        let bytes = (server.memory_bytes("VmRSS") - idle) / f64::from(ROWS);
        sizes += &format!(" {bytes:.0} |");
    }
    let loads = servers[0].client().stat("db_loads");

    let names = servers.iter().map(|server| server.name.as_str());
    let columns: Vec<_> = ["work"].into_iter().chain(names).chain(["ratio", "target"]).collect();
    heading("GET hits per server CPU-second", &columns);
    let (zipf, uniform) = (load::zipf(ROWS, 0.99), load::zipf(ROWS, 0.0));
    for (name, ids, depth, target) in [
        ("Zipf", &zipf, 1, Some(1.0)),
        ("Zipf", &zipf, 16, Some(1.7)),
        ("Zipf", &zipf, 64, Some(2.5)),
        ("uniform", &uniform, 64, None),
    ] {
        let load = Load { exchange: &get, connections: CONNECTIONS, depth, limit: RUN };
        let measure =
            |index: usize| load.run(&servers[index], ids.iter().copied().cycle()).per_cpu_second;
        Rounds::compare(&format!("{name}, depth {depth}"), target, servers.len(), measure);
    }
    println!("| resident bytes a key |{sizes} | |");
    assert_eq!(servers[0].client().stat("db_loads"), loads, "every GET was a hit");
    Cores::All.move_here();
}
