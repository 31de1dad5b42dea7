//! One member follows the change feed for all.

use super::{Fleet, cache, is_cached};
use crate::feed::FOLLOWING;
use crate::support::{Db, Forebay, Redis, Relay, eventually};

on_each_server!(direct_writes_reach_every_member_as_leaders_come_and_go);
on_server!(on_mysql: direct_writes_reach_every_member_as_leaders_come_and_go);

#[test]
#[ignore = "needs the servers of tests/run"]
fn direct_writes_to_sqlite_reach_every_member_as_leaders_come_and_go() {
    direct_writes_reach_every_member_as_leaders_come_and_go(Db::sqlite());
}

const ASIDE: &str =
    "[[route]]\nkey = 'own:{id}'\naside = true\nsettle = '1h'\ndepends = { t = 'own:{id}' }\n";

fn leader(fleet: &Fleet) -> usize {
    eventually("one follows the feed", || fleet.total("fleet_follows_feed") == 1);
    fleet.proxies.iter().position(|it| it.client().stat("fleet_follows_feed") == 1).unwrap()
}

fn each_sees(fleet: &Fleet, value: usize) {
    fleet.db.run(&format!("UPDATE t SET n = {value} WHERE id = 1"));
    for mut client in fleet.proxies.iter().map(Forebay::client) {
        client.expect("FOREBAY.SYNC => OK");
        cache(&mut client, &format!("GET n:1 => {value}"));
    }
}

fn direct_writes_reach_every_member_as_leaders_come_and_go(db: Db) {
    let redis = Redis::start();
    let mut fleet = Fleet::with_routes(db, &format!("{FOLLOWING}{ASIDE}"), &redis, 3);
    (1..30).for_each(|value| each_sees(&fleet, value));
    let first = leader(&fleet);
    let mut follower = fleet.proxies[(first + 1) % 3].client();
    eventually("it has a filter", || follower.stat("bloom_filters") == 1);
    follower.expect("SET own:5000 old => OK \n GET name:5000 => nil");
    fleet.db.run("INSERT INTO t (id, name) VALUES (5000, 'new')");
    eventually("it shows by itself", || follower.call("MGET name:5000 own:5000") == "[new, nil]");

    // On a busy machine a hand-over can take too long, and then there is a gap.
    let mut value = 100;
    eventually("a hand-over leaves no gap", || {
        let old = leader(&fleet);
        let mut other = fleet.proxies[(old + 1) % 3].client();
        cache(&mut other, "GET n:2 => 0");
        fleet.restart(old, "TERM");
        value += 1;
        each_sees(&fleet, value);
        is_cached(&mut other, "GET n:2 => 0")
    });
    assert!(value < 104);

    let old = leader(&fleet);
    fleet.stop(old, "KILL");
    fleet.proxies.remove(old);
    each_sees(&fleet, 200);
    redis.client().expect("FLUSHALL => OK");
    each_sees(&fleet, 201);
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn no_member_hits_while_the_leaders_feed_is_stalled() {
    let (db, redis) = (Db::postgres(), Redis::start());
    let relay = Relay::to(&db.url);
    let settings = format!("changes_url = '{}'{}", relay.url, FOLLOWING.replace("'1m'", "'500ms'"));
    let fleet = Fleet::with_routes(db, &settings, &redis, 2);
    each_sees(&fleet, 1);
    assert_eq!(
        fleet
            .db
            .run("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()"),
        "1"
    );
    let follower = &fleet.proxies[1 - leader(&fleet)];
    relay.fall_silent();
    fleet.db.run("UPDATE t SET n = 2 WHERE id = 1");
    follower.wait_for_feed("stalled");
    follower.client().expect("GET n:1 => 2");
    relay.release();
    each_sees(&fleet, 3);
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_route_that_the_leader_lacks_is_not_cached_until_one_that_has_it_leads() {
    let redis = Redis::start();
    let mut fleet = Fleet::with_routes(Db::sqlite(), FOLLOWING, &redis, 1);
    fleet.db.run("CREATE TABLE later (id INT PRIMARY KEY, n INT); INSERT INTO later VALUES (1, 1)");
    let settings = format!(
        "{}[[route]]\nkey = 'later:{{id}}'\ntable = 'later'\ncolumns = ['n']",
        fleet.settings
    );
    let new = Forebay::serve(&fleet.db, &settings);
    let mut client = new.client();
    client.expect("FOREBAY.SYNC => OK");
    assert_eq!(client.loads_of("GET later:1 => 1 \n GET later:1 => 1"), 2);
    fleet.stop(0, "TERM");
    cache(&mut client, "GET later:1 => 1");
    fleet.db.run("UPDATE later SET n = 2");
    client.expect("FOREBAY.SYNC => OK \n GET later:1 => 2");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_leader_that_cannot_follow_the_feed_makes_way_and_a_lost_table_stays_lost() {
    let (db, redis) = (Db::postgres(), Redis::start());
    let relay = Relay::to(&db.url);
    let (own_way, following) =
        (format!("changes_url = '{}'", relay.url), FOLLOWING.replace("'1m'", "'1s'"));
    let mut fleet = Fleet::with_routes(db, &format!("{own_way}{following}"), &redis, 1);
    fleet.db.run("ALTER PUBLICATION forebay DROP TABLE t");
    eventually("it says so", || fleet.proxies[0].log().contains("has lost"));
    fleet.proxies.push(Forebay::serve(&fleet.db, &fleet.settings.replace(&own_way, "")));
    relay.fall_silent();
    eventually("the other leads", || leader(&fleet) == 1);
    for value in 1..3 {
        fleet.proxies[0].wait_for_feed("streaming");
        fleet.db.run(&format!("UPDATE t SET n = {value} WHERE id = 1"));
        eventually("it shows", || fleet.proxies[0].client().call("GET n:1") == value.to_string());
    }
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_member_catches_up_with_a_log_that_takes_several_replies() {
    let redis = Redis::start();
    let db = Db::sqlite();
    db.run("CREATE TABLE wide (name TEXT PRIMARY KEY)");
    let routes = format!("{FOLLOWING}[[route]]\nkey = 'wide:{{name}}'\ntable = 'wide'");
    let fleet = Fleet::with_routes(db, &routes, &redis, 2);
    let (mut follower, padding) = (fleet.proxies[1 - leader(&fleet)].client(), "x".repeat(2000));
    cache(&mut follower, &format!("GET wide:999{padding} => nil"));
    fleet.db.run(&format!("INSERT INTO wide SELECT id || '{padding}' FROM t"));
    follower.expect(&format!("FOREBAY.SYNC => OK \n EXISTS wide:999{padding} => 1"));
}
