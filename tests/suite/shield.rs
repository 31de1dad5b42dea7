//! A hot key expires, one route is slow, one client is greedy, or the database fails.

use std::io::BufReader;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

use crate::load::{ROUTE, table};
use crate::support::{Client, Db, Forebay, Relay, eventually};

on_each_server!(a_frozen_database_opens_the_breaker_and_expired_values_stand_in);

#[test]
fn a_hot_key_is_reloaded_with_no_reader_waiting_unless_that_is_turned_off() {
    for refresh in [true, false] {
        let db = Db::sqlite();
        table(&db, 2);
        let forebay = Forebay::serve(&db, &format!("{ROUTE}ttl = '1s'\nrefresh = {refresh}"));
        let (mut client, mut round) = (forebay.client(), 0);
        client.expect("GET t:2 => n2");
        // On a busy machine the key may expire between two reads, so there can be several rounds.
        eventually("a new value has come as it should", || {
            round += 1;
            client.call("GET t:1");
            let misses = client.stat("misses");
            db.run(&format!("UPDATE t SET name = '{round}' WHERE id = 1"));
            eventually("it shows", || client.call("GET t:1") == round.to_string());
            (client.stat("misses") == misses) == refresh
        });
        assert_eq!(client.stat("refreshes") > 0, refresh);
        eventually("both keys have expired", || client.stat("local_entries") == 0);
    }
}

#[test]
fn a_key_that_never_expires_has_no_time_to_live() {
    let db = Db::sqlite();
    table(&db, 1);
    let forebay = Forebay::serve(&db, &format!("{ROUTE}ttl = 'never'\nstale_if_error = '1h'"));
    forebay
        .client()
        .expect("TTL t:1 => -1 \n SET t:1 new => OK \n GET t:1 => new \n TTL t:1 => -1");
}

fn a_frozen_database_opens_the_breaker_and_expired_values_stand_in(db: Db) {
    table(&db, 9);
    let relay = Relay::to(&db.url);
    let strict = "[[route]]\nkey = 'strict:{id}'\ntable = 't'\ncolumns = ['name']";
    let settings = format!(
        "[database]\nurl = '{}'\ntimeout = '1s'\n[defaults]\nttl = '2s'\n{ROUTE}stale_if_error = '1h'\n{strict}",
        relay.url
    );
    let forebay = Forebay::serve(&db, &settings);
    let mut client = forebay.client();
    let all = "MGET t:1 t:2 t:3 t:99 strict:1";
    eventually("they are loaded", || client.call(all) == "[n1, n2, n3, nil, n1]");
    eventually("one is written", || client.call("SET t:2 new") == "OK");
    client.call("FOREBAY.EVICT t:3");
    eventually("the rest expire", || client.call("DBSIZE") == "0");

    relay.fall_silent();
    client.expect("GET t:1 => n1");
    eventually("the breaker opens", || client.call("INFO forebay").contains("breaker:open"));
    let loads = client.loads_of(
        "GET t:1 => n1
        GET t:2 => !DBERR nothing was sent
        GET t:3 => !DBERR nothing was sent
        GET t:99 => !DBERR nothing was sent
        GET strict:1 => !DBERR nothing was sent
        SET t:4 lost => !DBERR nothing was sent
        INCR plain => 1",
    );
    assert_eq!((loads, client.stat("stale_hits"), client.stat("queued_loads")), (0, 2, 0));

    db.run("UPDATE t SET name = 'later' WHERE id = 1");
    relay.release();
    eventually("it is back", || client.call("MGET t:1 t:4") == "[later, n4]");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_flooded_route_that_hangs_leaves_connections_for_other_reads_and_for_writes() {
    let db = Db::postgres();
    table(&db, 9);
    let route = |name| {
        format!(
            "[[route]]\nkey = '{name}:{{id:int}}'\nread = 'SELECT :id FROM pg_advisory_xact_lock_shared(7) AS l(l)'\ndepends = {{}}\n"
        )
    };
    let (forebay, mut lock) =
        (Forebay::serve(&db, &[ROUTE.into(), route("a"), route("b")].concat()), db.connect());
    lock.run("SELECT pg_advisory_lock(7)");
    let (mut flood, mut client) = (forebay.client(), forebay.client());
    let keys: String = (0..200).map(|id| format!(" a:{id} b:{id}")).collect();
    flood.send(&format!("EXISTS{keys}"));
    eventually("they have all that they may", || client.stat("db_loads") == 6);
    client.expect("GET t:1 => n1 \n SET t:2 two => OK \n GET t:2 => two");
    assert_eq!(client.stat("queued_loads"), 394);
    drop(lock);
    assert_eq!(flood.reply().to_string(), "400");
}

#[test]
fn a_client_over_its_limit_keeps_its_hits_and_is_named() {
    let db = Db::sqlite();
    table(&db, 999);
    let forebay = Forebay::serve(&db, &format!("[limits]\nmisses_per_client = 3\n{ROUTE}"));
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 2], 0)).into()).unwrap();
    socket.connect(&forebay.address.into()).unwrap();
    let (mut greedy, mut other) = (Client(BufReader::new(socket.into())), forebay.client());

    greedy.expect("GET t:1 => n1");
    let replies =
        greedy.pipeline((2..900).flat_map(|id| [format!("GET t:{id}"), "GET t:1".into()]));
    let refused = replies.iter().filter(|it| it.starts_with("!DBERR this client is over")).count();
    assert!(refused > 700 && replies.iter().skip(1).step_by(2).all(|it| it == "n1"), "{refused}");
    assert_eq!(other.stat("db_loads") as usize + refused, 899);
    other.expect("GET t:999 => n999");
    greedy.expect("GET t:999 => n999 \n SET t:1 new => OK");

    let named = format!("throttled_client0:address=127.0.0.2,refused={refused}");
    assert!(other.call("INFO forebay").contains(&named));
    eventually("it is logged", || forebay.log().contains("client=127.0.0.2"));
    eventually("its allowance is back", || greedy.call("GET t:998") == "n998");
}
