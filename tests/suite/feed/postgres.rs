//! Publications, replica identities, partitions and slots.

use super::{EMAIL_ROUTE, FOLLOWING, Fed, NAME_ROUTE, USERS};
use crate::support::{Db, Forebay, check, eventually, subcommand};

on_server!(postgres:
    partitions_are_followed_as_they_come_and_go,
    setup_never_breaks_the_applications_writes,
    a_missing_old_value_evicts_the_route_but_an_echo_does_not,
    a_large_value_that_an_update_leaves_alone_is_still_a_key,
    a_table_that_is_not_published_has_no_feed,
    a_rewrite_that_sends_nothing_is_noticed,
    an_idle_or_dead_proxy_retains_no_wal,
    setup_says_what_a_default_server_lacks
);

fn partitions_are_followed_as_they_come_and_go(db: Db) {
    let schema = "
        CREATE TABLE users (id INT PRIMARY KEY, name TEXT) PARTITION BY RANGE (id);
        CREATE TABLE low (name TEXT, id INT PRIMARY KEY);
        ALTER TABLE users ATTACH PARTITION low FOR VALUES FROM (0) TO (10);
        CREATE TABLE high PARTITION OF users FOR VALUES FROM (10) TO (20);
        INSERT INTO users VALUES (1, 'Ada'), (2, 'Bob')";
    let mut fed = Fed::new(db, schema, NAME_ROUTE);
    fed.change(
        "UPDATE users SET id = 11 WHERE id = 1",
        "GET name:1 => Ada -> nil \n GET name:11 => nil -> Ada \n GET name:2 => Bob",
    );
    fed.change(
        "CREATE TABLE later PARTITION OF users DEFAULT; INSERT INTO later VALUES (21, 'Cy')",
        "GET name:21 => nil -> Cy",
    );
    fed.change("UPDATE later SET name = 'Di'", "GET name:21 => Cy -> Di \n GET name:2 => Bob");
    fed.change("ALTER TABLE users DETACH PARTITION high", "GET name:11 => Ada -> nil");
    fed.change("TRUNCATE low", "GET name:2 => Bob -> nil");
    assert_eq!(fed.client.stat("change_gaps"), 1);
    fed.db.run("CREATE UNLOGGED TABLE loose PARTITION OF users FOR VALUES FROM (30) TO (40)");
    fed.db.run("INSERT INTO users VALUES (31, 'Ed')");
    fed.client.expect("FOREBAY.SYNC => OK \n GET name:31 => Ed");
    fed.db.run("UPDATE users SET name = 'Fay' WHERE id = 31");
    eventually("it shows", || fed.client.call("GET name:31") == "Fay");
}

fn setup_never_breaks_the_applications_writes(db: Db) {
    let tables = ["bare", "deferred", "parent", "parted", "listed", "derived", "Odd'name"];
    db.run(
        r#"CREATE TABLE bare (id INT, n INT); CREATE TABLE deferred (id INT PRIMARY KEY DEFERRABLE, n INT);
        CREATE TABLE parent (id INT PRIMARY KEY, n INT); CREATE TABLE child () INHERITS (parent);
        CREATE TABLE parted (id INT, n INT) PARTITION BY LIST (id); CREATE TABLE one PARTITION OF parted FOR VALUES IN (1);
        CREATE TABLE listed (id INT PRIMARY KEY, n INT, more INT); CREATE PUBLICATION theirs FOR TABLE listed (id, n);
        CREATE TABLE derived (id INT, n INT, m INT GENERATED ALWAYS AS (n) STORED); ALTER TABLE derived REPLICA IDENTITY FULL;
        CREATE TABLE "Odd'name" (id INT PRIMARY KEY, n INT); CREATE TABLE unrouted (id INT, n INT)"#,
    );
    let route = |(at, table): (usize, &&str)| {
        format!(
            "[[route]]\nkey = 'r{at}:{{n}}'\nread = '''SELECT max(id) FROM \"{table}\" WHERE n = :n'''\ndepends = {{ \"{table}\" = 'r{at}:{{n}}' }}\n"
        )
    };
    let routes: String = tables.iter().enumerate().map(route).collect();
    let mut fed = Fed::new(db, "SELECT 1", &routes);
    for (at, table) in tables.iter().enumerate() {
        let table = format!("\"{table}\"");
        let into = table.replace("parent", "child");
        fed.change(
            &format!("INSERT INTO {into} (id, n) VALUES (1, 5)"),
            &format!("GET r{at}:5 => nil -> 1"),
        );
        fed.change(
            &format!("UPDATE {table} SET n = 6"),
            &format!("GET r{at}:5 => 1 -> nil \n GET r{at}:6 => nil -> 1"),
        );
        fed.change(&format!("DELETE FROM {table}"), &format!("GET r{at}:6 => 1 -> nil"));
    }
    fed.change(
        "INSERT INTO unrouted VALUES (1, 1); UPDATE unrouted SET n = 2;
        CREATE TABLE two PARTITION OF parted FOR VALUES IN (2); INSERT INTO two VALUES (2, 1); UPDATE two SET n = 7",
        "GET r3:7 => nil -> 2",
    );
    assert_eq!(fed.db.run("SELECT relreplident FROM pg_class WHERE relname = 'listed'"), "d");
}

fn a_missing_old_value_evicts_the_route_but_an_echo_does_not(db: Db) {
    db.run(&format!("{USERS}; CREATE PUBLICATION forebay FOR TABLE users"));
    let settings = format!("{FOLLOWING}{NAME_ROUTE}{EMAIL_ROUTE}");
    assert!(check(&db, &settings).unwrap().contains("users does not log its old keys"));
    let mut fed = Fed::around(Forebay::serve(&db, &settings), db);
    fed.forebay.wait_for_feed("streaming");
    fed.change(
        "UPDATE users SET email = 'z' WHERE id = 1",
        "GET by:a => Ada -> nil \n GET name:2 => Bob",
    );
    fed.change("DELETE FROM users WHERE id = 3", "GET by:c => Cy -> nil \n GET name:2 => Bob");
    fed.client.warm("GET by:b => Bob");
    fed.client.expect("SET name:1 Eve => OK \n FOREBAY.SYNC => OK \n GET by:z => Eve");
    assert_eq!(fed.client.loads_of("GET by:b => Bob"), 0);
}

fn a_large_value_that_an_update_leaves_alone_is_still_a_key(db: Db) {
    let key = "k".repeat(2500);
    let schema = format!(
        "CREATE TABLE users (id INT PRIMARY KEY, email TEXT, name TEXT); ALTER TABLE users ALTER email SET STORAGE EXTERNAL;
        CREATE UNIQUE INDEX ON users (email); INSERT INTO users VALUES (1, '{key}', 'Ada'), (2, 'b', 'Bob')"
    );
    let mut fed = Fed::new(db, &schema, EMAIL_ROUTE);
    fed.change(
        "UPDATE users SET name = 'Eve' WHERE id = 1",
        &format!("GET by:{key} => Ada -> Eve \n GET by:b => Bob"),
    );
}

fn a_table_that_is_not_published_has_no_feed(db: Db) {
    db.run(&format!("{USERS}; CREATE UNLOGGED TABLE scratch (id INT PRIMARY KEY, n INT); INSERT INTO scratch VALUES (1, 1)"));
    let routes =
        format!("{NAME_ROUTE}[[route]]\nkey = 's:{{id}}'\ntable = 'scratch'\ncolumns = ['n']");
    let mut fed = Fed::new(db, "SELECT 1", &routes);
    eventually("it says so", || fed.forebay.log().contains("no change feed for s:{id}"));
    fed.change("UPDATE scratch SET n = 2", "GET s:1 => 1 -> 2 \n GET name:1 => Ada");
    let refusal = check(&fed.db, &format!("changes = 'require'\n{routes}")).unwrap_err();
    assert!(refusal.contains("scratch cannot be published"), "{refusal}");
}

fn a_rewrite_that_sends_nothing_is_noticed(db: Db) {
    let mut fed = Fed::users(db);
    fed.client.warm("GET name:1 => Ada");
    fed.db.run("ALTER TABLE users ALTER name TYPE VARCHAR(20) USING upper(name)");
    eventually("it shows", || fed.client.call("GET name:1") == "ADA");
}

fn an_idle_or_dead_proxy_retains_no_wal(db: Db) {
    let fed = Fed::users(db.on_its_own_server());
    fed.db.run("CREATE DATABASE other");
    let end = fed.db.run("SELECT pg_current_wal_lsn()");
    let is_past = format!("SELECT restart_lsn >= '{end}' FROM pg_replication_slots");
    eventually("the slot lets go", || {
        fed.db.run("CHECKPOINT").is_empty() && fed.db.run(&is_past) == "t"
    });
    fed.forebay.process.signal("KILL");
    eventually("the slot is gone", || fed.db.run(&is_past).is_empty());
}

fn setup_says_what_a_default_server_lacks(db: Db) {
    let db = db.on_a_server_with(
        "-c wal_level=replica -c synchronous_standby_names=* -c synchronous_commit=local",
    );
    db.run(USERS);
    let settings = format!("{FOLLOWING}{NAME_ROUTE}");
    let printed = subcommand("setup", &db, &settings).unwrap();
    for step in [
        "SET wal_level = logical;",
        "restart PostgreSQL",
        "list the standbys by name",
        "ADD TABLE ONLY public.users;",
    ] {
        assert!(printed.contains(step), "{printed}");
    }
    assert!(!printed.contains("REPLICA IDENTITY"), "the primary key is enough: {printed}");
    assert_eq!(db.run("SELECT count(*) FROM pg_publication"), "0");
    let forebay = Forebay::serve(&db, &settings);
    forebay.wait_for_feed("off");
    let log = forebay.log();
    assert!(
        log.matches("WARN").count() == 1
            && log.contains("wal_level")
            && log.contains("forebay setup"),
        "{log}"
    );
    subcommand("setup --apply", &db, &settings).unwrap();
    assert_eq!(db.run("SELECT setting FROM pg_file_settings WHERE name = 'wal_level'"), "logical");
    assert_eq!(db.run("SELECT tablename FROM pg_publication_tables"), "users");
}
