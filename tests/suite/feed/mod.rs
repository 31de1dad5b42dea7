//! Writes made directly in SQL. Entries here never expire, so only the feed can evict them.

mod audit;
mod binlog;
mod faults;
mod postgres;
mod sqlite;
mod writes;

use crate::support::{Client, Db, Forebay};

/// A long `max_lag`, so that a busy machine causes no reload.
pub const FOLLOWING: &str = "
    changes = 'auto'
    max_lag = '1m'
    [cache]
    audit = 0
    [defaults]
    ttl = 'never'
    null_ttl = 'never'
";

const NAME_ROUTE: &str = "
    [[route]]
    key = 'name:{id}'
    table = 'users'
    columns = ['name']
    writes = 'through'
";

const EMAIL_ROUTE: &str = "
    [[route]]
    key = 'by:{email}'
    table = 'users'
    columns = ['name']
";

const USERS: &str = "
    CREATE TABLE users (id INT PRIMARY KEY, email VARCHAR(20) UNIQUE, name VARCHAR(20));
    INSERT INTO users VALUES (1, 'a', 'Ada'), (2, 'b', 'Bob'), (3, 'c', 'Cy')";

struct Fed {
    forebay: Forebay,
    client: Client,
    db: Db,
}

impl Fed {
    fn new(db: Db, schema: &str, routes: &str) -> Fed {
        db.run(schema);
        Fed::around(Forebay::following(&db, &format!("{FOLLOWING}{routes}")), db)
    }

    fn users(db: Db) -> Fed {
        Fed::new(db, USERS, &format!("{NAME_ROUTE}{EMAIL_ROUTE}"))
    }

    fn around(forebay: Forebay, db: Db) -> Fed {
        Fed { client: forebay.client(), forebay, db }
    }

    /// Each line is `command => reply before -> reply after`, and the first reply is cached when
    /// `sql` runs. A line with one reply must stay cached.
    #[track_caller]
    fn change(&mut self, sql: &str, script: &str) {
        let (mut before, mut after, mut kept) = (String::new(), String::new(), String::new());
        for line in script.lines().filter(|line| !line.trim().is_empty()) {
            match line.split_once(" -> ") {
                Some((old, new)) => {
                    before += &format!("{old}\n");
                    after += &format!("{} => {new}\n", line.split_once("=>").unwrap().0);
                }
                None => kept += &format!("{line}\n"),
            }
        }
        self.client.expect("FOREBAY.SYNC => OK");
        self.client.warm(&(before + &kept));
        self.db.run(sql);
        self.client.expect(&format!("FOREBAY.SYNC => OK\n{after}"));
        assert_eq!(self.client.loads_of(&kept), 0, "{sql} evicted some of\n{kept}");
    }
}
