//! Bloom filters: what they keep from the database, their size, and when they are built again.

use crate::load::{ROUTE, table};
use crate::support::{Client, Db, Forebay, eventually};

on_each_database!(
    a_filter_keeps_absent_keys_from_the_database,
    no_key_written_while_filters_are_rebuilt_reads_as_absent,
    a_filter_grows_and_shrinks_with_its_table,
);

/// A field of the first route's filter in INFO, or NaN while there is none.
fn reported(client: &mut Client, field: &str) -> f64 {
    let info = client.call("INFO forebay");
    let line =
        info.lines().find(|line| line.starts_with("bloom0:route=t:{id},")).unwrap_or_default();
    let value = line.split(',').find_map(|it| it.strip_prefix(field)?.strip_prefix('='));
    value.map_or(f64::NAN, |value| value.parse().unwrap())
}

fn a_filter_keeps_absent_keys_from_the_database(db: Db) {
    table(&db, 50_000);
    let forebay = Forebay::serve(
        &db,
        &format!(
            r#"{ROUTE}bloom = true
        [[route]]
        key = "q:{{id}}"
        read = "SELECT name FROM t WHERE id = :id"
        keys = "SELECT id FROM t"
        format = "rows"
        depends = {{ t = "q:{{id}}" }}
        bloom = true
    "#
        ),
    );
    let mut client = forebay.client();
    eventually("the filters are built", || client.stat("bloom_filters") == 2);
    let replies = client.pipeline((100_000..200_000).map(|id| format!("GET t:{id}")));
    assert!(replies.iter().all(|reply| reply == "nil"));
    assert!(client.stat("db_loads") <= 1000 && client.stat("bloom_rejects") >= 99_000);
    let measured = client.stat("db_loads") as f64 / 100_000.0;
    assert!((reported(&mut client, "false_positive_rate") - measured).abs() < 1e-4);
    assert!(reported(&mut client, "bytes") <= 2.0 * 50_000.0);
    assert!((0.75..=0.8).contains(&reported(&mut client, "fill")));
    let present = client.pipeline((1..=50_000).step_by(17).map(|id| format!("EXISTS t:{id}")));
    assert!(present.iter().all(|reply| reply == "1"));
    client.expect(
        r#"
        GET q:100000 => []
        SET t:100000 new => OK
        MGET t:100000 q:100000 => [new, [{"name":"new"}]]
    "#,
    );
    db.run("INSERT INTO t VALUES (100001, 'direct')");
    client.expect("FOREBAY.EVICT t:100001 => 0 \n GET t:100001 => direct");
}

fn no_key_written_while_filters_are_rebuilt_reads_as_absent(db: Db) {
    table(&db, 100);
    let forebay = Forebay::serve(&db, &format!("{ROUTE}bloom = true\nttl = '400ms'\n"));
    let (mut client, mut ids) = (forebay.client(), 101..);
    for _ in 0..4 {
        client.call("FLUSHALL");
        while client.stat("bloom_filters") == 0 {
            let id = ids.next().unwrap();
            client.expect(&format!("SET t:{id} new => OK"));
        }
        let written = client.pipeline((101..ids.start).map(|id| format!("GET t:{id}")));
        assert!(written.iter().all(|value| value == "new"));
    }
}

fn a_filter_grows_and_shrinks_with_its_table(db: Db) {
    table(&db, 0);
    let settings = format!("changes = 'auto'\nmax_lag = '1m'\n{ROUTE}bloom = true\nttl = 'never'");
    let forebay = Forebay::following(&db, &settings);
    let mut client = forebay.client();
    eventually("it is built", || reported(&mut client, "keys") == 0.0);
    let empty = reported(&mut client, "bytes");
    db.fill("t", 20_000);
    eventually("it has grown", || reported(&mut client, "bytes") > 4.0 * empty);
    db.run("DELETE FROM t WHERE id > 100");
    eventually("it has shrunk", || reported(&mut client, "keys") < 5000.0);
    client.expect("FOREBAY.SYNC => OK \n MGET t:100 t:101 => [n100, nil]");
}

#[test]
fn the_feed_keeps_a_filter_good_past_its_ttl() {
    let db = Db::sqlite();
    table(&db, 100);
    let forebay =
        Forebay::following(&db, &format!("changes = 'auto'\n{ROUTE}bloom = true\nttl = '3s'"));
    let mut client = forebay.client();
    eventually("it is built", || reported(&mut client, "keys") == 100.0);
    // Only a new scan would drop the deleted key.
    db.run("DELETE FROM t WHERE id = 100");
    client.expect("FOREBAY.SYNC => OK \n GET t:1 => n1");
    eventually("`ttl` has passed", || client.call("DBSIZE") == "0");
    assert_eq!(reported(&mut client, "keys"), 100.0);
}

#[test]
fn a_flood_of_absent_keys_leaves_real_ones_cached() {
    let db = Db::sqlite();
    table(&db, 1000);
    let forebay = Forebay::serve(&db, &format!("[cache]\nmemory = '1MiB'\n{ROUTE}bloom = true"));
    let mut client = forebay.client();
    eventually("it is built", || client.stat("bloom_filters") == 1);
    let mut misses_of = |ids: std::ops::Range<u32>| {
        let before = client.stat("misses");
        client.pipeline(ids.map(|id| format!("GET t:{id}")));
        client.stat("misses") - before
    };
    assert_eq!(misses_of(1..1001), 1000);
    assert!(misses_of(2000..52_000) < 500);
    assert_eq!(misses_of(1..1001), 0);
}
