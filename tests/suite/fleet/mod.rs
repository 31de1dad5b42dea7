//! Several proxies with one database and one Redis.

mod faults;
mod feed;
mod rolling;
mod sharing;

use crate::support::{Client, Db, Forebay, Redis, eventually, subcommand};

const ROUTES: &str = "
    [[route]]
    key = 'n:{id}'
    table = 't'
    columns = ['n']
    writes = 'through'
    [[route]]
    key = 'name:{id}'
    table = 't'
    columns = ['name']
    writes = 'through'
    inserts = true
    bloom = true
";

struct Fleet {
    proxies: Vec<Forebay>,
    settings: String,
    db: Db,
}

fn table(db: &Db) {
    db.run("CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(20), n INT DEFAULT 0)");
    db.fill("t", 999);
}

impl Fleet {
    /// The database has [`table`]. `settings` follows the lines of `[database]`.
    fn start(db: Db, settings: String, size: usize) -> Fleet {
        if settings.contains("changes =") {
            subcommand("setup --apply", &db, &settings).unwrap();
        }
        let proxies = std::thread::scope(|scope| {
            let starting: Vec<_> =
                (0..size).map(|_| scope.spawn(|| Forebay::serve(&db, &settings))).collect();
            starting.into_iter().map(|it| it.join().unwrap()).collect()
        });
        let fleet = Fleet { proxies, settings, db };
        fleet.wait_until_whole();
        fleet
    }

    fn with_routes(db: Db, routes: &str, redis: &Redis, size: usize) -> Fleet {
        table(&db);
        Fleet::start(db, format!("{routes}{ROUTES}{}", redis.settings()), size)
    }

    fn wait_until_whole(&self) {
        for mut client in self.proxies.iter().map(Forebay::client) {
            eventually("the fleet is whole", || {
                client.stat("fleet_members") == self.proxies.len() as u64
                    && client.stat("open_fences") == 0
            });
        }
    }

    fn clients<const N: usize>(&self) -> [Client; N] {
        std::array::from_fn(|at| self.proxies[at].client())
    }

    fn total(&self, stat: &str) -> u64 {
        self.proxies.iter().map(|proxy| proxy.client().stat(stat)).sum()
    }

    fn stop(&mut self, at: usize, signal: &str) {
        self.proxies[at].process.signal(signal);
        self.proxies[at].process.0.wait().unwrap();
    }

    fn restart(&mut self, at: usize, signal: &str) {
        self.stop(at, signal);
        self.proxies[at] = Forebay::serve(&self.db, &self.settings);
    }
}

/// Until each reply is a hit in this proxy's own tier.
#[track_caller]
fn cache(client: &mut Client, script: &str) {
    eventually(script, || is_cached(client, script));
}

#[track_caller]
fn is_cached(client: &mut Client, script: &str) -> bool {
    let misses = client.stat("misses");
    client.expect(script);
    client.stat("misses") == misses
}
