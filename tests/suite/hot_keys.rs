//! FOREBAY.HOTKEYS and `redis-cli --hotkeys`.

use crate::clients::on_both_keyspaces;
use crate::support::{Forebay, run};
use crate::tools::tool;

#[test]
fn the_busiest_keys_are_ranked_for_those_who_may_see_them() {
    let (forebay, _db) = Forebay::with_users(
        "password = 'p'\n[[user]]\nname = 'u'\npassword = 'p'\nkeys = ['seen:*']",
    );
    let mut client = forebay.client();
    client.expect("GET early => !NOAUTH \n AUTH p => OK \n FOREBAY.HOTKEYS => []");
    client.pipeline(
        ["INCR plain", "GET plain", "MGET seen:1 plain", "SET name:2 Bo", "GET seen:1"].repeat(50),
    );
    client.expect(
        "FOREBAY.HOTKEYS => [[plain, 150], [seen:1, 100], [name:2, 50]]
        FOREBAY.HOTKEYS 1 => [[plain, 150]]
        FOREBAY.HOTKEYS -1 => !ERR out of range
        FOREBAY.HOTKEYS many => !ERR not an integer
        OBJECT FREQ seen:1 => 100
        OBJECT FREQ missing => nil
        AUTH u p => OK
        FOREBAY.HOTKEYS => [[seen:1, 100]]
        OBJECT FREQ name:2 => !NOPERM
        SELECT 1 => OK
        FOREBAY.HOTKEYS => []",
    );
}

#[test]
#[ignore = "needs the clients of tests/run"]
fn redis_cli_finds_routed_and_plain_hot_keys() {
    on_both_keyspaces(|forebay, _, _| {
        forebay.client().pipeline(["GET seen:1", "INCR plain", "GET seen:1"].repeat(100));
        let report = run(&mut tool("redis-cli", forebay, "--hotkeys")).replace('"', "");
        for line in ["counter: 200\tkeyname: seen:1", "counter: 100\tkeyname: plain"] {
            assert!(report.contains(line), "{report}");
        }
    });
}
