//! What PostgreSQL must have for the feed, and what it has.
//!
//! Publishing a table with no replica identity makes the application's own UPDATEs fail. So each
//! table gets one first, and a partitioned table is published whole only if every future partition
//! will inherit one.

use std::collections::{HashMap, HashSet};

use super::rows::Families;
use crate::feed::{Cover, Coverage, Feed, Need};
use crate::sql::{Dialect, Fault, Link, Param, Survey, Watched, texts};

pub const NAME: &str = "forebay";

const IDENTITY: &str =
    "SELECT extract(epoch FROM pg_postmaster_start_time())::text, current_database()::text";

const SERVER: &str = "
    SELECT current_setting('server_version_num'), current_setting('wal_level'),
        (least(current_setting('max_wal_senders')::int, current_setting('max_replication_slots')::int) > 0)::text,
        current_setting('synchronous_standby_names'), pg_is_in_recovery()::text, rolname::text,
        (rolsuper OR rolreplication OR EXISTS (SELECT FROM pg_roles r
            WHERE r.rolname = 'rds_replication' AND pg_has_role(r.oid, 'member')))::text
    FROM pg_roles WHERE rolname = session_user";

const PUBLICATION: &str = "
    SELECT (pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot)::text
    FROM pg_publication WHERE pubname = 'forebay'";

/// A row filter hides changes.
const PUBLISHED: &str = "
    SELECT format('%I.%I', schemaname, tablename) FROM pg_publication_tables t
    WHERE pubname = 'forebay' AND to_jsonb(t)->>'rowfilter' IS NULL";

/// The root comes first. Updates fail if the identity has a column that a column list in any
/// publication leaves out, or from version 18 a generated one.
const FAMILY: &str = "
    WITH RECURSIVE tree(oid) AS (
        SELECT $1::text::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = oid)
    SELECT c.oid::text, format('%I.%I', nspname, relname), relkind::text || relpersistence::text,
        relreplident::text,
        (SELECT json_agg(attname) FROM pg_index JOIN pg_attribute ON attrelid = indrelid
            AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
         WHERE indrelid = c.oid AND indimmediate AND indisvalid
            AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)::text,
        (NOT EXISTS (SELECT FROM pg_publication_rel r WHERE prrelid IN (SELECT oid FROM tree)
                AND to_jsonb(r)->>'prattrs' IS NOT NULL))::text,
        (SELECT json_agg(attname) FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> ''
            AND NOT attisdropped AND current_setting('server_version_num')::int >= 180000)::text
    FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
    ORDER BY c.oid <> $1::text::oid, 2";

/// Any DDL rewrites some row of the catalog, which changes that row's `xmin`.
const FINGERPRINTS: &str = "
    WITH RECURSIVE tree(name, oid) AS (
        SELECT name, family::oid FROM unnest($1::text[], $2::text[]) AS t(name, family)
        UNION SELECT name, inhrelid FROM tree JOIN pg_inherits ON inhparent = oid)
    SELECT name, hashtextextended(concat_ws(' ', to_regclass(name)::oid,
        string_agg(concat_ws(',', tree.oid,
            (SELECT xmin::text || ':' || relfilenode FROM pg_class WHERE oid = tree.oid),
            ARRAY(SELECT xmin::text FROM pg_publication_rel WHERE prrelid = tree.oid ORDER BY 1),
            ARRAY(SELECT xmin::text FROM pg_trigger WHERE tgrelid = tree.oid ORDER BY 1),
            ARRAY(SELECT xmin::text FROM pg_rewrite WHERE ev_class = tree.oid ORDER BY 1)), ' ' ORDER BY tree.oid),
        ARRAY(SELECT a.xmin::text || ARRAY(SELECT xmin::text FROM pg_enum WHERE enumtypid = atttypid ORDER BY 1)::text
            FROM pg_attribute a WHERE attrelid = to_regclass(name) AND attnum > 0 ORDER BY attnum)), 0)::text
    FROM tree GROUP BY name
    UNION ALL SELECT 'server', concat(strpos(current_setting('synchronous_standby_names'), '*') > 0,
        (SELECT xmin FROM pg_publication WHERE pubname = 'forebay'))
    UNION ALL SELECT '', pg_current_wal_insert_lsn()::text";

/// A table, a partition or a child by inheritance.
struct Member {
    oid: u32,
    sql_name: String,
    is_partitioned: bool,
    /// An ordinary, logged table.
    is_loggable: bool,
    has_generated_identity: bool,
    is_full: bool,
    may_be_full: bool,
    /// It has a primary key that can serve as one.
    passes_identity_on: bool,
    /// The columns of its replica identity's index.
    identity: Vec<String>,
}

pub async fn obstacles(feed: &Feed, link: &mut dyn Link) -> Result<Vec<Need>, Fault> {
    if !feed.has_one_server(IDENTITY).await? {
        return Ok(vec![Need::other_server()]);
    }
    let mut as_reader = match &feed.endpoint {
        Some(endpoint) => Some(endpoint.connect().await?),
        None => None,
    };
    let server =
        texts(as_reader.as_deref_mut().map_or(&mut *link, |it| it), SERVER, &[]).await?.pop();
    let [version, wal_level, has_slots, standbys, is_standby, user, may_replicate] =
        server.unwrap_or_default();
    if let Some(link) = as_reader {
        link.close().await;
    }
    let (mut needs, restart) = (Vec::new(), "restart PostgreSQL");
    if version.parse().is_ok_and(|version: u32| version < 140_000) {
        return Ok(vec![Need::new("PostgreSQL is older than 14", []).by_hand("upgrade it")]);
    }
    if is_standby == "true" {
        return Ok(vec![
            Need::new("the server is a standby", []).by_hand("name the primary in `url`"),
        ]);
    }
    if wal_level != "logical" {
        needs.push(
            Need::new("wal_level is not logical", ["ALTER SYSTEM SET wal_level = logical".into()])
                .by_hand(restart),
        );
    }
    for setting in
        ["max_wal_senders", "max_replication_slots"].into_iter().filter(|_| has_slots != "true")
    {
        needs.push(
            Need::new(format!("{setting} may be 0"), [format!("ALTER SYSTEM SET {setting} = 10")])
                .by_hand(restart),
        );
    }
    if standbys.contains('*') {
        let lack =
            "`*` in synchronous_standby_names would make Forebay a standby that commits rely on";
        needs.push(Need::new(lack, []).by_hand("list the standbys by name"));
    }
    if may_replicate != "true" {
        let grant = format!("ALTER ROLE {} REPLICATION", Dialect::Postgres.quote(&user));
        needs.push(Need::new("the user may not replicate", [grant]));
    }
    match texts(link, PUBLICATION, &[]).await?.pop() {
        None => needs.push(Need::new(
            "there is no publication `forebay`",
            [format!("CREATE PUBLICATION {NAME}")],
        )),
        Some([is_whole]) if is_whole != "true" => {
            // Widening it would break the updates of any table in it that has no identity.
            let need = Need::new("the publication `forebay` leaves changes out", []);
            needs.push(need.by_hand("drop it, and run `forebay setup` again"));
        }
        Some(_) => {}
    }
    Ok(needs)
}

pub async fn inspect(link: &mut dyn Link, survey: &Survey) -> Result<(Coverage, Families), Fault> {
    let mut published: HashSet<_> =
        texts::<1>(link, PUBLISHED, &[]).await?.into_iter().flatten().collect();
    let (mut coverage, mut families, mut covers) =
        (Coverage::default(), Families::new(), HashMap::new());
    for (index, watched) in survey.tables.iter().enumerate() {
        let members: Vec<_> = texts(link, FAMILY, &[&watched.table.family])
            .await?
            .into_iter()
            .map(Member::new)
            .collect();
        members.iter().for_each(|member| families.entry(member.oid).or_default().push(index));
        let cover = covers.entry(&watched.table.family).or_insert_with(|| {
            let cover = cover(watched, &members, &published);
            coverage.needs.extend(need(watched, &members, &mut published));
            cover
        });
        coverage.tables.push(*cover);
    }
    Ok((coverage, families))
}

impl Member {
    fn new(
        [oid, sql_name, kind, setting, identity, is_unlisted, generated]: [String; 7],
    ) -> Member {
        let [identity, generated]: [Vec<String>; 2] =
            [identity, generated].map(|names| serde_json::from_str(&names).unwrap_or_default());
        Member {
            has_generated_identity: generated
                .iter()
                .any(|it| setting == "f" || identity.contains(it)),
            oid: oid.parse().unwrap_or_default(),
            sql_name,
            is_partitioned: kind.starts_with('p'),
            is_loggable: kind == "rp",
            passes_identity_on: setting == "d" && !identity.is_empty(),
            is_full: setting == "f",
            may_be_full: is_unlisted == "true" && generated.is_empty(),
            identity,
        }
    }

    fn has_identity(&self) -> bool {
        !self.has_generated_identity && (self.is_full || !self.identity.is_empty())
    }

    /// Whether an update or a delete tells the old value of each column that keys are made of.
    /// No identity has a generated column.
    fn tells_old_keys(&self, watched: &Watched) -> bool {
        self.is_full
            || self.has_identity()
                && watched.columns.iter().all(|it| it.generated || self.identity.contains(&it.name))
    }
}

fn cover(watched: &Watched, members: &[Member], published: &HashSet<String>) -> Cover {
    let mut leaves = members.iter().filter(|member| !member.is_partitioned);
    let is_logged = |it: &Member| it.is_loggable && published.contains(&it.sql_name);
    match () {
        () if members.is_empty() || !leaves.clone().all(is_logged) => Cover::Nothing,
        () if watched.columns.iter().any(|column| column.generated) => Cover::Routes,
        () if leaves.all(|it| it.tells_old_keys(watched)) => Cover::Keys,
        () => Cover::Routes,
    }
}

fn need(watched: &Watched, members: &[Member], published: &mut HashSet<String>) -> Option<Need> {
    let (root, name) = (members.first()?, &watched.table.name);
    let leaves = members.iter().filter(|member| !member.is_partitioned);
    if !leaves.clone().all(|it| it.is_loggable && (it.has_identity() || it.may_be_full)) {
        let lack = format!(
            "{name} cannot be published: it is unlogged, foreign or materialized, or can have no replica identity"
        );
        return Some(Need::new(lack, []));
    }
    let unfit = leaves.clone().filter(|it| !it.tells_old_keys(watched) && it.may_be_full);
    let mut sql: Vec<_> =
        unfit.map(|it| format!("ALTER TABLE ONLY {} REPLICA IDENTITY FULL", it.sql_name)).collect();
    let mut missing: Vec<_> = leaves.filter(|it| published.insert(it.sql_name.clone())).collect();
    let lack = if missing.is_empty() { "does not log its old keys" } else { "is not published" };
    // A primary key passes to new partitions; REPLICA IDENTITY FULL does not.
    if root.is_partitioned && root.passes_identity_on && !missing.is_empty() {
        missing = vec![root];
    }
    sql.extend(
        missing.iter().map(|it| format!("ALTER PUBLICATION {NAME} ADD TABLE ONLY {}", it.sql_name)),
    );
    // While it waits for a lock, the application's queries would wait behind it.
    let impatient = "SET LOCAL lock_timeout = '2s'".to_owned();
    (!sql.is_empty())
        .then(|| Need::new(format!("{name} {lack}"), [impatient].into_iter().chain(sql)))
}

/// The end of the WAL, and a fingerprint of each definition that the survey rests on.
pub async fn fingerprints(
    link: &mut dyn Link,
    survey: &Survey,
) -> Result<(String, HashMap<String, String>), Fault> {
    let tables = survey.tables.iter().map(|it| &it.table).chain(&survey.others);
    let (names, families) =
        tables.map(|it| (Some(it.sql_name.clone()), Some(it.family.clone()))).unzip();
    let mut all = HashMap::new();
    let mut each = |row: Vec<crate::route::Cell>| {
        let [name, print] = [0, 1].map(|at| row[at].text().unwrap_or_default().to_owned());
        all.insert(name, print);
    };
    link.query(FINGERPRINTS.into(), vec![Param::Texts(names), Param::Texts(families)], &mut each)
        .await?;
    Ok((all.remove("").unwrap_or_default(), all))
}
