//! GETs of cached keys, per CPU-second of the server.

use crate::load::{self, Load};
use crate::report::heading_for;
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
    let mut sizes = String::new();
    for (index, server) in servers.iter().enumerate() {
        let idle = server.memory_bytes("VmRSS");
        load::each_key_once(server, if index == 0 { &get } else { &set });
        load::each_key_once(server, &get);
        let bytes = (server.memory_bytes("VmRSS") - idle) / f64::from(ROWS);
        sizes += &format!(" {bytes:.0} |");
    }
    let loads = servers[0].client().stat("db_loads");

    heading_for("GET hits per server CPU-second", &servers);
    let (zipf, uniform) = (load::zipf(ROWS, 0.99), load::zipf(ROWS, 0.0));
    for (name, ids, depth, target) in [
        ("Zipf", &zipf, 1, Some(1.0)),
        ("Zipf", &zipf, 16, Some(1.7)),
        ("Zipf", &zipf, 64, Some(2.5)),
        ("uniform", &uniform, 64, None),
    ] {
        Load::against(&format!("{name}, depth {depth}"), target, &servers, &get, depth, ids);
    }
    println!("| resident bytes a key |{sizes} | |");
    assert_eq!(servers[0].client().stat("db_loads"), loads, "every GET was a hit");
    Cores::All.move_here();
}
