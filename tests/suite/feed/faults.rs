//! A feed that is early, late, cut off or not there.

use std::time::{Duration, Instant};

use super::{FOLLOWING, Fed, NAME_ROUTE, USERS};
use crate::support::{
    Certificates, Db, Engine, Forebay, Relay, Sql, check, eventually, subcommand,
};

on_each_server!(
    a_commit_that_waits_for_a_standby_is_not_left_stale,
    no_read_outlasts_max_lag_when_the_feed_is_cut_off,
    hits_go_on_while_the_database_is_down_and_then_catch_up,
    a_database_that_turns_new_connections_away_is_not_taken_for_down,
    setup_grants_what_a_plain_user_lacks,
    the_feed_verifies_tls,
);
on_server!(on_mysql: a_commit_that_waits_for_a_standby_is_not_left_stale, no_read_outlasts_max_lag_when_the_feed_is_cut_off, setup_grants_what_a_plain_user_lacks);

const MAX_LAG: Duration = Duration::from_millis(500);

fn impatient(more: &str) -> String {
    format!("{more}\n{}{NAME_ROUTE}", FOLLOWING.replace("'1m'", "'500ms'"))
}

fn a_commit_that_waits_for_a_standby_is_not_left_stale(db: Db) {
    let mut fed = Fed::users(db.on_its_own_server());
    let switch = |db: &Db, is_on: bool| {
        match db.engine {
        Engine::Postgres => {
            let names = if is_on { "absent" } else { "" };
            db.run(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"));
            db.run("SELECT pg_reload_conf()");
            // The checkpointer tells the others; it has done so once it has done this.
            eventually("it applies", || db.run("SHOW synchronous_standby_names") == names);
            db.run("CHECKPOINT");
        }
        _ if db.is_mysql() => _ = db.run(&format!("SET GLOBAL rpl_semi_sync_source_timeout = 600000, GLOBAL rpl_semi_sync_source_enabled = {is_on}")),
        _ => _ = db.run(&format!(
            "SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC, GLOBAL rpl_semi_sync_master_timeout = 600000,
            GLOBAL rpl_semi_sync_master_enabled = {is_on}"
        )),
    }
    };
    let hold_a_commit = |fed: &mut Fed, old: &str, new: &str| {
        fed.client.expect("FOREBAY.SYNC => OK");
        fed.client.warm(&format!("GET name:1 => {old}"));
        switch(&fed.db, true);
        std::thread::scope(|scope| {
            let (url, update) =
                (&fed.db.url, format!("UPDATE users SET name = '{new}' WHERE id = 1"));
            scope.spawn(move || Sql::open(url).unwrap().run(&update));
            let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                eventually("the change has arrived", || fed.client.stat("open_fences") > 0);
                // SYNC makes the feed look at the commit once more.
                fed.client.expect(&format!(
                    "FOREBAY.SYNC => OK \n GET name:1 => {old} \n GET name:1 => {old}"
                ));
            }));
            switch(&fed.db, false);
            held.unwrap();
        });
        fed.client.warm(&format!("GET name:1 => {new}"));
    };
    if fed.db.is_mysql() {
        fed.db.run("INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'");
    }
    hold_a_commit(&mut fed, "Ada", "Eve");
    if fed.db.is_mysql() {
        let modes = match &*fed.db.run("SELECT @@gtid_mode") {
            "ON" => ["ON_PERMISSIVE", "OFF_PERMISSIVE", "OFF"],
            _ => ["OFF_PERMISSIVE", "ON_PERMISSIVE", "ON"],
        };
        fed.db.run("SET GLOBAL enforce_gtid_consistency = ON");
        modes.iter().for_each(|mode| _ = fed.db.run(&format!("SET GLOBAL gtid_mode = {mode}")));
        hold_a_commit(&mut fed, "Eve", "Fay");
    }
}

/// Reads until `name` shows. A read that began `max_lag` after the write must have it.
#[track_caller]
fn rename_within_max_lag(fed: &mut Fed, name: &str) {
    fed.db.run(&format!("UPDATE users SET name = '{name}' WHERE id = 1"));
    let committed = Instant::now();
    eventually("it shows", || {
        let (age, reply) = (committed.elapsed(), fed.client.call("GET name:1"));
        assert!(reply == name || age < MAX_LAG, "{reply} was read after {age:?}");
        reply == name
    });
}

fn no_read_outlasts_max_lag_when_the_feed_is_cut_off(db: Db) {
    db.run(USERS);
    let relay = Relay::to(&db.url);
    let mut fed = Fed::around(
        Forebay::following(&db, &impatient(&format!("changes_url = '{}'", relay.url))),
        db,
    );
    fed.client.warm("GET name:1 => Ada");
    relay.cut();
    rename_within_max_lag(&mut fed, "Eve");
    eventually("it has reconnected", || fed.client.stat("change_gaps") > 1);
    fed.client.warm("GET name:1 => Eve");

    let (gaps, warnings) =
        (fed.client.stat("change_gaps"), fed.forebay.log().matches("WARN").count());
    relay.fall_silent();
    rename_within_max_lag(&mut fed, "Fay");
    fed.forebay.wait_for_feed("stalled");
    assert_eq!(fed.client.loads_of("GET name:1 => Fay \n GET name:1 => Fay"), 2);
    eventually("it gives the stream up", || fed.forebay.log().matches("WARN").count() > warnings);
    relay.release();
    fed.forebay.wait_for_feed("streaming");
    assert!(fed.client.stat("change_gaps") > gaps);
    fed.change("UPDATE users SET name = 'Gus' WHERE id = 1", "GET name:1 => Fay -> Gus");
}

fn hits_go_on_while_the_database_is_down_and_then_catch_up(db: Db) {
    let db = db.on_its_own_server();
    db.run(USERS);
    let settings = format!("[database]\nurl = '$URL'\ntimeout = '1s'\n{}", impatient(""));
    let mut fed = Fed::around(Forebay::following(&db, &settings), db);
    fed.client.warm("GET name:1 => Ada");
    fed.db.stop();
    fed.forebay.wait_for_feed("stalled");
    eventually("it is known to be down", || fed.client.call("GET name:1") == "Ada");
    fed.client.expect("GET name:2 => !DBERR \n FOREBAY.SYNC => !DBERR stalled");
    fed.db.start();
    eventually("it is up", || Sql::open(&fed.db.url).is_ok());
    fed.db.run("UPDATE users SET name = 'Eve' WHERE id = 1");
    fed.forebay.wait_for_feed("streaming");
    eventually("it has caught up", || fed.client.call("FOREBAY.SYNC") == "OK");
    fed.client.expect("GET name:1 => Eve");
}

fn a_database_that_turns_new_connections_away_is_not_taken_for_down(db: Db) {
    db.run(USERS);
    let (name, admin) =
        (db.url.rsplit('/').next().unwrap().to_owned(), db.pick(["", "postgres@", "root@"]));
    let account = format!("{name}{}", db.pick(["", "", "@'127.0.0.1'"]));
    db.run(&format!("CREATE USER {account}; GRANT ALL ON users TO {account}"));
    let (url, relay) = (db.url.replace(admin, &format!("{name}@")), Relay::to(&db.url));
    let feed = impatient(&format!("changes_url = '{}'", relay.url));
    let settings = format!("[database]\nurl = '{url}'\ntimeout = '30s'\n{feed}");
    let mut fed = Fed::around(Forebay::following(&db, &settings), db);
    fed.client.warm("GET name:1 => Ada");
    let limit = fed.db.pick(["", "CONNECTION LIMIT 0", "WITH MAX_USER_CONNECTIONS 1"]);
    fed.db.run(&format!("ALTER USER {account} {limit}"));
    relay.cut();
    rename_within_max_lag(&mut fed, "Eve");
}

fn setup_grants_what_a_plain_user_lacks(db: Db) {
    db.run(USERS);
    let (name, admin) =
        (db.url.rsplit('/').next().unwrap().to_owned(), db.pick(["", "postgres@", "root@"]));
    db.run(&match db.engine {
        Engine::Postgres => format!("CREATE USER {name} PASSWORD 'p@ss'; GRANT SELECT, UPDATE ON users TO {name}"),
        _ => format!("CREATE USER {name}@'127.0.0.1' IDENTIFIED BY 'p@ss'; GRANT SELECT, UPDATE ON users TO {name}@'127.0.0.1'"),
    });
    let url = db.url.replace(admin, &format!("{name}:p%40ss@"));
    let settings = format!("[database]\nurl = '{url}'\n{FOLLOWING}{NAME_ROUTE}");
    let lack = db.pick(["", "may not replicate", "lacks REPLICATION SLAVE"]);
    let refusal = check(&db, &settings.replace("'auto'", "'require'")).unwrap_err();
    assert!(refusal.contains(lack) && refusal.contains("forebay setup"), "{refusal}");

    let mut fed = Fed::around(Forebay::serve(&db, &settings), db);
    fed.client.expect("FOREBAY.SYNC => !ERR no change feed");
    fed.client.warm("GET name:1 => Ada");
    fed.db.run("UPDATE users SET name = 'Eve' WHERE id = 1");
    fed.client.expect("GET name:1 => Ada");
    assert!(
        subcommand("setup --apply", &fed.db, &settings).unwrap_err().contains("as a user who may")
    );

    fed.db.run(
        &subcommand("setup", &fed.db, &settings)
            .unwrap()
            .replace("\nBEGIN;", "")
            .replace("\nCOMMIT;", ""),
    );
    fed.forebay.wait_for_feed("streaming");
    fed.change(
        "UPDATE users SET name = 'Fay' WHERE id = 1",
        "GET name:1 => Eve -> Fay \n GET name:2 => Bob",
    );
    assert!(subcommand("setup", &fed.db, &settings).unwrap().contains("has all that it needs"));
    let log = fed.forebay.log();
    assert!(
        log.matches("WARN").count() <= 3 && log.contains(lack) && !log.contains("p@ss"),
        "{log}"
    );
}

fn the_feed_verifies_tls(db: Db) {
    let (certificates, other) = (Certificates::new(), Certificates::new());
    certificates.give_to_a_server();
    let db = db.on_a_server_with(&certificates.fill(db.pick([
        "",
        "-c ssl=on -c ssl_cert_file=$CERTS/own.crt -c ssl_key_file=$CERTS/own.key",
        "--ssl-cert=$CERTS/own.crt --ssl-key=$CERTS/own.key",
    ])));
    db.run(USERS);
    let settings = format!("ca = '$CERTS/ca.crt'\n{FOLLOWING}{NAME_ROUTE}");
    let mut fed = Fed::around(Forebay::following(&db, &certificates.fill(&settings)), db);
    fed.change("UPDATE users SET name = 'Eve' WHERE id = 1", "GET name:1 => Ada -> Eve");
    if fed.db.engine == Engine::Postgres {
        assert_eq!(
            fed.db.run("SELECT ssl FROM pg_stat_ssl JOIN pg_stat_replication USING (pid)"),
            "t"
        );
    }
    assert!(check(&fed.db, &other.fill(&settings)).unwrap_err().contains("certificate"));
}
