//! Proxies that are replaced one by one, with the same routes or with others.

use std::sync::atomic::Ordering::SeqCst;

use super::faults::{ALL, Load};
use super::{Fleet, cache, is_cached};
use crate::support::{Db, Forebay, Redis, eventually};

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_rolling_restart_under_load_fails_no_request() {
    let redis = Redis::start();
    let mut fleet = Fleet::with_routes(Db::postgres(), "changes = 'require'\n", &redis, 3);
    Load::run(&mut fleet, |fleet, load| {
        for proxy in 0..3 {
            fleet.stop(proxy, "TERM");
            let members =
                || redis.client().call("HGET forebay:{fleet} members").matches(';').count();
            assert!(members() <= 2, "it has said that it leaves, so no write waits for it");
            fleet.proxies[proxy] = Forebay::serve(&fleet.db, &fleet.settings);
            load.progress(fleet, ALL);
        }
        assert_eq!(load.errors.each_ref().map(|it| it.load(SeqCst)), [0; 3]);
    });
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_route_that_only_some_members_have_is_never_stale_or_plain() {
    let redis = Redis::start();
    let mut fleet = Fleet::with_routes(Db::sqlite(), "", &redis, 1);
    let old_settings = fleet.settings.clone();
    fleet.settings = format!(
        "[[route]]\nkey = 'row:{{id}}'\ntable = 't'\ncolumns = ['id', 'n']\n{old_settings}"
    );
    fleet.proxies.push(Forebay::serve(&fleet.db, &fleet.settings));
    let [mut old, mut new] = fleet.clients();
    cache(&mut new, r#"MGET row:1 n:1 n:2 => [{"id":1,"n":0}, 0, 0]"#);
    old.expect("SET n:1 1 => OK \n GET row:1 => !DBERR another proxy \n MSET a 1 row:1 x => !DBERR another proxy \n GET row:1:lock => nil");
    new.expect(r#"MGET row:1 n:1 => [{"id":1,"n":1}, 1]"#);
    assert!(is_cached(&mut new, "GET n:2 => 0"));
    cache(&mut old, "GET n:3 => 0");
    new.expect("SET n:3 3 => OK");
    old.expect("GET n:3 => 3");

    // What the new routes shared must not outlast a spell of the old ones.
    fleet.stop(0, "TERM");
    eventually("it is alone", || new.stat("fleet_members") == 1);
    new.expect(r#"GET row:4 => {"id":4,"n":0}"#);
    fleet.proxies[0] = Forebay::serve(&fleet.db, &old_settings);
    fleet.stop(1, "TERM");
    let [mut old] = fleet.clients();
    old.expect("SET n:4 4 => OK");
    eventually("the key is plain again", || old.call("GET row:4") == "nil");
    fleet.restart(0, "TERM");
    fleet.proxies[0].client().expect(r#"GET row:4 => {"id":4,"n":4}"#);
}
