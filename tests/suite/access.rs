//! Users, TLS, and secrets.

use std::process::Command;

use crate::support::{Certificates, Db, Forebay, Redis, check, free_port, run};

const USERS: &str = "
    [[user]]
    name = 'shop'
    password = 'pw-shop'
    keys = ['shop:*', 'name:1']
    [[user]]
    name = 'viewer'
    password = 'pw-viewer'
    read_only = true
";

const ON_ANY_KEYSPACE: &str = "
    GET shop:a => !NOAUTH
    AUTH pw-shop => !WRONGPASS
    AUTH shop pw-viewer => !WRONGPASS
    AUTH shop pw-shop => OK
    ACL WHOAMI => shop
    MSET shop:a 1 => OK
    SET name:1 Eve => OK
    GET name:2 => !NOPERM key
    MGET shop:a other => !NOPERM key
    COPY shop:a other => !NOPERM key
    WATCH other => !NOPERM key
    FLUSHALL => !NOPERM 'flushall'
    CLIENT LIST => !NOPERM
    MULTI => OK
    DEL user:1 => !NOPERM key
    EXEC => !EXECABORT
    AUTH viewer pw-viewer => OK
    MGET shop:a name:2 => [1, Bob]
    SET name:1 x => !NOPERM 'set'
    DEL shop:a => !NOPERM 'del'
    FOREBAY.EVICT name:1 => !NOPERM
    FLUSHDB => !NOPERM
    AUTH shop pw-shop => OK
    KEYS * => [shop:a]
    RESET => RESET
    GET shop:a => !NOAUTH
";

#[test]
fn users_keep_to_their_keys_and_rights() {
    Forebay::with_users(USERS).0.client().expect_pipelined(ON_ANY_KEYSPACE);
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn keyspace_notifications_name_only_what_a_user_may_see() {
    let redis = Redis::configured(free_port(), "save ''\nnotify-keyspace-events KE$", &[]);
    let (forebay, _db) = Forebay::with_users(&(redis.settings() + USERS));
    let [mut shop, mut viewer] = ["shop", "viewer"].map(|name| {
        let mut client = forebay.client();
        client.expect(&format!("AUTH {name} pw-{name} => OK \n PSUBSCRIBE __key*@2__:* => [psubscribe, __key*@2__:*, 1]"));
        client
    });
    redis.client().expect("SELECT 2 => OK \n MSET forebay:own 1 other 1 shop:a 1 => OK");
    for (client, first) in [(&mut shop, "shop:a"), (&mut viewer, "other")] {
        for _ in ["keyspace", "keyevent"] {
            let notice = client.reply().to_string();
            assert!(notice.contains(first), "{notice}");
        }
    }
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn so_do_their_passed_commands_and_scripts() {
    let redis = Redis::start();
    let (forebay, _db) = Forebay::with_users(&(redis.settings() + USERS));
    let mut client = forebay.client();
    client.expect_pipelined(ON_ANY_KEYSPACE);
    redis.client().expect("SET other hidden => OK");
    client.call("AUTH shop pw-shop");
    let nul = '\0';
    let sha = client.call(r#"SCRIPT LOAD 'return redis.call("get", ARGV[1])'"#);
    client.expect(&format!(
        r#"
        LPUSH shop:list 1 => 1
        LMOVE shop:list other LEFT LEFT => !NOPERM key
        ZUNIONSTORE shop:z 1 other => !NOPERM key
        SORT shop:list GET o* => !NOPERM
        SORT shop:list STORE{nul} other => !NOPERM key
        SORT shop:list GET{nul} o* => !NOPERM
        GEORADIUS shop:g 0 0 1 km STORE shop:ok STORE other => !NOPERM key
        RANDOMKEY => !NOPERM
        SCRIPT FLUSH => !NOPERM
        FCALL f 0 => !NOPERM
        EVAL 'return redis.call("incr", KEYS[1])' 1 shop:a => 2
        EVAL 'return 1' 1 other => !NOPERM key
        EVALSHA {sha} 1 shop:a shop:a => 2
        EVALSHA {sha} 1 shop:a other => !NOPERM declares
        EVAL 'return redis.pcall("flushall")' 0 => !NOPERM declares
        EVAL 'return _G.redis.call("get", "other")' 0 => !ERR nil value
        EVAL 'return loadstring("return redis")().call("get", "other")' 0 => !ERR nil value
        AUTH viewer pw-viewer => OK
        LRANGE shop:list 0 -1 => [1]
        LPOP shop:list => !NOPERM 'lpop'
        EVALSHA {sha} 0 other => hidden
        EVAL 'return redis.call("del", KEYS[1])' 1 other => !ERR not allowed from read-only scripts
        MULTI => OK
        EVAL 'return redis.call("del", KEYS[1])' 1 other => QUEUED
    "#
    ));
    assert!(client.call("EXEC").contains("read-only scripts"));
    client.call("AUTH shop pw-shop");
    assert_eq!(
        client
            .call_words(&[
                "EVAL",
                "#!lua flags=no-writes\nreturn redis.call('get', KEYS[1])",
                "1",
                "shop:a"
            ])
            .to_string(),
        "2"
    );
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn tls_to_clients_and_to_redis_with_no_secret_in_sight() {
    let (certificates, port, stranger) = (Certificates::new(), free_port(), Certificates::new());
    let secured = format!(
        "port 0\ntls-port {port}\ntls-cert-file $CERTS/own.crt\ntls-key-file $CERTS/own.key\ntls-auth-clients no\n\
         user app on >hunter2@ ~* &* +@all\nuser default off\nsave ''"
    );
    let _redis = Redis::configured(port, &certificates.fill(&secured), &[]);
    let upstream = format!(
        "[redis]\nurl = 'rediss://app:hunter2%40@localhost:{port}'\nca = '$CERTS/ca.crt'\n"
    );
    let own =
        "[tls]\ncert = '$CERTS/own.crt'\nkey = '$CERTS/own.key'\nclient_ca = '$CERTS/ca.crt'\n";
    let (forebay, db) =
        Forebay::with_users(&certificates.fill(&format!("password = 'hunter3'\n{upstream}{own}")));
    let cli = |arguments: &str| {
        let all =
            format!("-p {} -a hunter3 --no-auth-warning -e {arguments}", forebay.address.port());
        let mut command = Command::new("redis-cli");
        command.args(certificates.fill(&all).split(' '));
        command
    };
    let tls = "--tls --cacert $CERTS/ca.crt --cert $CERTS/own.crt --key $CERTS/own.key";
    assert_eq!(run(&mut cli(&format!("{tls} SETRANGE big 9000000 x"))), "9000001\n");
    assert_eq!(run(&mut cli(&format!("{tls} GET big"))).len(), 9_000_002);
    for refused in ["PING", "--tls --cacert $CERTS/ca.crt PING"] {
        assert!(!cli(refused).output().unwrap().stdout.starts_with(b"PONG"), "{refused}");
    }
    let mut seen = ["INFO", "CONFIG GET *", "CLIENT LIST", "SLOWLOG GET"]
        .map(|it| run(&mut cli(&format!("{tls} {it}"))))
        .concat();
    for (settings, cause) in [
        (certificates.fill(&upstream.replace("%40", "")), "WRONGPASS"),
        (stranger.fill(&upstream), "certificate"),
        (certificates.fill(&own.replace("own.key", "ca.key")), "`cert` and `key`"),
    ] {
        let error = check(&db, &settings).unwrap_err();
        assert!(error.contains(cause), "{error}");
        seen += &error;
    }
    assert!(!(seen + &forebay.log()).contains("hunter"));
}

#[test]
#[ignore = "needs the servers of tests/run"]
fn a_database_ca_rules_out_an_unencrypted_connection() {
    let certificates = Certificates::new();
    for db in [Db::postgres(), Db::mariadb()] {
        let error =
            check(&db, &certificates.fill("[database]\nurl = '$URL'\nca = '$CERTS/ca.crt'"))
                .unwrap_err();
        assert!(error.contains("TLS") || error.contains("certificate"), "{error}");
    }
}
