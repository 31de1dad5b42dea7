//! Sentinel and Cluster upstreams.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::keyspace::scan_all;
use crate::support::{Cluster, Forebay, Redis, eventually, free_port};

const CLIENTS: usize = 4;

/// Each client increments a key of its own while `trouble` runs, which is given a way to wait until
/// each has had more successes. Returns every client's replies.
fn under_load(forebay: &Forebay, trouble: impl FnOnce(&dyn Fn())) -> Vec<Vec<String>> {
    let (is_done, successes) = (&AtomicBool::new(false), &[const { AtomicUsize::new(0) }; CLIENTS]);
    let client = |number: usize| {
        let (mut client, mut replies) = (forebay.client(), Vec::new());
        while !is_done.load(SeqCst) {
            let batch = client.pipeline(vec![format!("INCR n{number}"); 5]);
            successes[number]
                .fetch_add(batch.iter().filter(|it| !it.starts_with('!')).count(), SeqCst);
            replies.extend(batch);
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        replies
    };
    let progress = || {
        let before = successes.each_ref().map(|count| count.load(SeqCst));
        eventually("every client gets on", || {
            successes.iter().zip(before).all(|(now, before)| now.load(SeqCst) > before + 20)
        });
    };
    std::thread::scope(|scope| {
        let clients: Vec<_> =
            (0..CLIENTS).map(|number| scope.spawn(move || client(number))).collect();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| trouble(&progress)));
        is_done.store(true, SeqCst);
        outcome.unwrap();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    })
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn killing_the_sentinels_master_applies_no_increment_twice() {
    let login = "save ''\nrequirepass secret\nmasterauth secret\nrepl-diskless-sync-delay 0";
    let master = Redis::configured(free_port(), login, &[]);
    let replica = Redis::configured(
        free_port(),
        &format!("{login}\nreplicaof 127.0.0.1 {}", master.port),
        &[],
    );
    eventually("the replica has synced", || {
        replica.client().pipeline(["AUTH secret", "INFO"])[1].contains("master_link_status:up")
    });
    let watch = format!(
        "requirepass watcher\nsentinel monitor main 127.0.0.1 {} 1\nsentinel auth-pass main secret\n\
         sentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 3000",
        master.port
    );
    let sentinel = Redis::configured(free_port(), &watch, &["--sentinel"]);
    eventually("the replica is known", || {
        sentinel.client().pipeline(["AUTH watcher", "SENTINEL REPLICAS main"])[1]
            .contains("status, ok")
    });
    let url = format!(
        "redis+sentinel://:secret@127.0.0.1:{},127.0.0.1:{}/main",
        free_port(),
        sentinel.port
    );
    let (forebay, _db) =
        Forebay::with_users(&format!("[redis]\nurl = '{url}'\nsentinel_password = 'watcher'"));
    let mut blocked = forebay.client();
    blocked.send("BLPOP never 0");

    let histories = under_load(&forebay, |progress| {
        progress();
        drop(master);
        assert!(blocked.reply().to_string().starts_with("!ERR"));
        eventually("the replica is promoted", || {
            replica.client().pipeline(["AUTH secret", "ROLE"])[1].starts_with("[master")
        });
        progress();
    });
    for replies in histories {
        // The replica may lack the last increments, so the count can fall back, but never skip.
        let mut most = 0;
        for reply in &replies {
            match reply.parse::<u64>() {
                Ok(count) => assert!(
                    count <= std::mem::replace(&mut most, count) + 1,
                    "{count} was reached too soon"
                ),
                Err(_) if reply.contains("unknown") => most += 1,
                Err(_) => assert!(reply.contains("was not run"), "{reply}"),
            }
        }
        assert!(replies.iter().any(|reply| reply.starts_with('!')));
    }
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn sentinels_that_are_set_up_anew_are_followed_from_their_lower_epoch() {
    let (old, new, port) = (Redis::start(), Redis::start(), free_port());
    let watch = |master: &Redis, epoch: u8| {
        let settings = format!(
            "sentinel monitor main 127.0.0.1 {} 1\nsentinel config-epoch main {epoch}",
            master.port
        );
        Redis::configured(port, &settings, &["--sentinel"])
    };
    let sentinel = watch(&old, 5);
    new.client().expect("SET master new => OK");
    let (forebay, _db) =
        Forebay::with_users(&format!("[redis]\nurl = 'redis+sentinel://127.0.0.1:{port}/main'"));
    let mut client = forebay.client();
    client.expect("GET master => nil");
    drop(sentinel);
    let _sentinel = watch(&new, 0);
    eventually("it has moved", || client.call("GET master") == "new");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn moving_slots_applies_each_increment_once_and_in_order() {
    let cluster = Cluster::start();
    let (forebay, _db) = Forebay::with_users(&cluster.settings());
    let mut nodes: Vec<_> = cluster
        .0
        .iter()
        .map(|node| (node.port, node.client().call("CLUSTER MYID"), node.client()))
        .collect();
    let histories = under_load(&forebay, |progress| {
        progress();
        for key in (0..CLIENTS).chain(0..CLIENTS).map(|number| format!("n{number}")) {
            let slot = nodes[0].2.call(&format!("CLUSTER KEYSLOT {key}"));
            let from = nodes
                .iter_mut()
                .position(|node| node.2.call(&format!("EXISTS {key}")) == "1")
                .unwrap();
            nodes.rotate_left(from);
            let [(_, source_id, source), (port, target_id, target), (.., third)] = &mut nodes[..]
            else {
                panic!()
            };
            target.expect(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id} => OK"));
            source.expect(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id} => OK \n MIGRATE 127.0.0.1 {port} {key} 0 9000 => OK"));
            progress();
            let expected = format!(
                "WATCH {{{key}}}other => OK \n MULTI => OK \n EXISTS {{{key}}}other => QUEUED \n EXEC => [0] \n MULTI => OK \n EXISTS {key} => QUEUED \n EXEC => [1]"
            );
            forebay.client().expect(&expected);
            forebay
                .client()
                .expect(&format!("EVAL 'return redis.call(\"EXISTS\", KEYS[1])' 1 {key} => 1"));
            for node in [target, source, third] {
                node.expect(&format!("CLUSTER SETSLOT {slot} NODE {target_id} => OK"));
            }
            progress();
        }
    });
    for (number, replies) in histories.iter().enumerate() {
        assert!(
            (1..).zip(replies).all(|(count, reply)| *reply == count.to_string()),
            "{:?}",
            replies.iter().find(|it| it.starts_with('!'))
        );
        forebay.client().expect(&format!("GET n{number} => {}", replies.len()));
    }
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_cluster_looks_like_one_server() {
    let cluster = Cluster::start();
    let (forebay, db) = Forebay::with_users(&cluster.settings());
    let (mut client, mut subscriber) = (forebay.client(), forebay.client());
    subscriber.expect("SUBSCRIBE news => [subscribe, news, 1]");
    let sha = client.call("SCRIPT LOAD 'return KEYS[1]'");
    client.expect_pipelined(&format!(
        "
        MSET a 1 b 2 c 3 d 4 => OK
        MGET d c seen:1 b x a => [4, 3, Ada, 2, nil, 1]
        EXISTS a b x c => 3
        DEL c d x => 2
        RENAME a b => !CROSSSLOT
        EVALSHA {sha} 1 a => a
        EVALSHA {sha} 1 b => b
        SCRIPT EXISTS {sha} 00 => [1, 0]
        RPUSH {{t}}list x => 1
        BLPOP {{t}}list 1 => [{{t}}list, x]
        MULTI => OK
        INCR a => QUEUED
        INCR b => QUEUED
        EXEC => !CROSSSLOT
        PUBLISH news hello => 1
        CLUSTER SLOTS => !ERR cluster support disabled
        DBSIZE => 3
        SELECT 1 => OK
        GET a => !ERR no database 1
        SELECT 0 => OK
    "
    ));
    assert_eq!(subscriber.reply().to_string(), "[message, news, hello]");
    crate::transactions::increment_optimistically(&forebay, "counter");
    let keys: HashSet<_> = (0..500).map(|id| format!("k{id}")).collect();
    client.pipeline(keys.iter().map(|key| format!("SET {key} 1")));
    assert_eq!(scan_all(&mut client, "SCAN CURSOR MATCH k*", |_| ()), keys);
    client.expect("FLUSHALL => OK");
    cluster.0.iter().for_each(|node| node.client().expect("KEYS [^f]* => []"));
    assert!(
        crate::support::check(&db, &cluster.0[0].settings())
            .unwrap_err()
            .contains("redis+cluster://")
    );
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_script_that_returns_a_redirect_runs_once() {
    let cluster = Cluster::start();
    let (forebay, _db) = Forebay::with_users(&cluster.settings());
    let (slot, port) = (cluster.0[0].client().call("CLUSTER KEYSLOT b"), cluster.0[0].port);
    let errors = [
        format!("MOVED {slot} 127.0.0.1:{port}"),
        format!("ASK {slot} 127.0.0.1:{port}"),
        "TRYAGAIN Multiple keys request".into(),
    ];
    let script = "redis.call('INCR', KEYS[1]); return redis.error_reply(ARGV[1])";
    let mut client = forebay.client();
    for (runs, error) in (1..).zip(errors) {
        let reply = client.call_words(&["EVAL", script, "1", "b", &error]).to_string();
        assert_eq!((reply, client.call("GET b")), (format!("!{error}"), format!("{runs}")));
    }
    client.expect("EVALSHA 00 1 b => !NOSCRIPT \n EVAL 'return {1, {2}}' 0 => [1, [2]]");
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_connection_to_a_demoted_redis_is_not_kept() {
    let (redis, master) = (Redis::start(), Redis::start());
    let (forebay, _db) = Forebay::with_users(&format!("{}share = false", redis.settings()));
    let (mut client, mut direct) = (forebay.client(), redis.client());
    client.expect("SET a 1 => OK");
    direct.expect(&format!("REPLICAOF 127.0.0.1 {} => OK", master.port));
    client.expect("SET a 2 => !READONLY");
    eventually("it has gone", || !direct.call("CLIENT LIST").contains("cmd=set"));
    direct.expect("REPLICAOF NO ONE => OK");
    eventually("it connects again", || client.call("SET a 3") == "OK");
}
