//! What MySQL and MariaDB must have for the feed, and opening the stream.

use mysql_async::prelude::Queryable;
use mysql_async::{
    BinlogStream, BinlogStreamRequest, ClientIdentity, Conn, DriverError, Error, OptsBuilder,
    SslOpts,
};
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};

use crate::feed::credentials::Credentials;
use crate::feed::{Cover, Coverage, Need, broken};
use crate::sql::{Dialect, Fault, Link, Survey, texts};

const MAX_EVENT_BYTES: usize = 1 << 30;
/// Heartbeats let the server notice a reader that has gone. 4 asks MariaDB for its events as they are.
const SESSION: &str = "SET @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000, \
    @mariadb_slave_capability = 4";

const SETTINGS: &str = "SELECT VERSION(), @@log_bin, @@GLOBAL.binlog_format, @@GLOBAL.binlog_row_image, CURRENT_USER()";

pub struct Server {
    /// By `changes_url`.
    pub link: Box<dyn Link>,
    pub is_mariadb: bool,
    pub has_gtids: bool,
    has_binlog: bool,
    format: String,
    image: String,
    account: String,
    grants: Grants,
    status_query: &'static str,
}

/// The lines of SHOW GRANTS, which include those of active roles.
pub struct Grants(Vec<String>);

impl Grants {
    pub async fn read(link: &mut dyn Link) -> Result<Grants, Fault> {
        Ok(Grants(texts::<1>(link, "SHOW GRANTS", &[]).await?.concat()))
    }

    /// Whether one of `names` is held on all schemas, or else on `schema`.
    pub fn has(&self, names: &[&str], schema: Option<&str>) -> bool {
        self.0.iter().filter_map(|line| line.strip_prefix("GRANT ")?.split_once(" ON ")).any(
            |(held, on)| {
                let is_on_schema =
                    |name| on.replace('\\', "").starts_with(&(Dialect::MySql.quote(name) + ".* "));
                (on.starts_with("*.* ") || schema.is_some_and(is_on_schema))
                    && held
                        .split(',')
                        .any(|it| it == "ALL PRIVILEGES" || names.contains(&it.trim()))
            },
        )
    }
}

impl Server {
    pub async fn new(mut link: Box<dyn Link>) -> Result<Server, Fault> {
        let [version, log_bin, format, image, account] =
            texts(&mut *link, SETTINGS, &[]).await?.pop().unwrap_or_default();
        let is_mariadb = version.contains("MariaDB");
        let has_gtids =
            !is_mariadb && texts(&mut *link, "SELECT @@gtid_mode", &[]).await? == [["ON"]];
        let numbers: Vec<u32> = version.split('.').map_while(|it| it.parse().ok()).collect();
        let is_renamed = !is_mariadb && numbers[..] >= [8, 2][..];
        let status_query = if is_renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" };
        let (grants, has_binlog) = (Grants::read(&mut *link).await?, log_bin == "1");
        Ok(Server {
            link,
            is_mariadb,
            has_gtids,
            has_binlog,
            format,
            image,
            account,
            grants,
            status_query,
        })
    }

    pub fn obstacles(&self) -> Vec<Need> {
        let mut needs = Vec::new();
        if !self.has_binlog {
            let step = "put `log_bin` and `binlog_format = ROW` in the server's configuration, and restart it";
            needs.push(Need::new("the binlog is off", []).by_hand(step));
        }
        let mut wanted =
            vec![&["REPLICATION SLAVE"][..], &["REPLICATION CLIENT", "BINLOG MONITOR"]];
        wanted.extend((!self.is_mariadb && !self.has_gtids).then_some(&["PROCESS"][..]));
        let missing: Vec<_> = wanted
            .iter()
            .filter(|names| !self.grants.has(names, None))
            .map(|names| names[0])
            .collect();
        if let Some((user, host)) = self.account.rsplit_once('@').filter(|_| !missing.is_empty()) {
            let (missing, account) =
                (missing.join(", "), [user, host].map(|it| Dialect::MySql.quote(it)).join("@"));
            needs.push(Need::new(
                format!("the user lacks {missing}"),
                [format!("GRANT {missing} ON *.* TO {account}")],
            ));
        }
        needs
    }

    pub async fn coverage(&mut self, survey: &Survey) -> Result<Coverage, Fault> {
        let status = if self.obstacles().is_empty() {
            texts(&mut *self.link, self.status_query, &[]).await?.pop()
        } else {
            None
        };
        let [_, _, only, ignored] = status.unwrap_or_default();
        let mut coverage = Coverage::default();
        for (name, value, wanted) in
            [("binlog_format", &self.format, "ROW"), ("binlog_row_image", &self.image, "FULL")]
        {
            let scope = if self.is_mariadb { "GLOBAL" } else { "PERSIST" };
            let need = Need::new(
                format!("{name} is {value}, which does not tell keys"),
                [format!("SET {scope} {name} = '{wanted}'")],
            );
            let step = "put it in the server's configuration too; it applies to new connections";
            coverage.needs.extend(
                (value != wanted).then(|| if self.is_mariadb { need.by_hand(step) } else { need }),
            );
        }
        let logged = if coverage.needs.is_empty() { Cover::Keys } else { Cover::Routes };
        for table in survey.tables.iter().map(|watched| &watched.table) {
            let lists = |list: &str| list.split(',').any(|it| it == table.schema);
            let is_logged = if only.is_empty() { !lists(&ignored) } else { lists(&only) };
            coverage.tables.push(if is_logged { logged } else { Cover::Nothing });
            let need =
                Need::new(format!("the binlog leaves out the database of {}", table.name), []);
            coverage.needs.extend(
                (!is_logged).then(|| need.by_hand("change binlog_do_db or binlog_ignore_db")),
            );
        }
        Ok(coverage)
    }

    /// The binlog's file and length.
    pub async fn end(&mut self) -> Result<(String, u64), Fault> {
        let [file, offset] =
            texts(&mut *self.link, self.status_query, &[]).await?.pop().unwrap_or_default();
        Ok((file, offset.parse().map_err(|_| broken("the binlog is off"))?))
    }
}

pub async fn stream(
    options: &MySqlConnectOptions,
    file: &str,
    offset: u64,
) -> Result<BinlogStream, Error> {
    let Credentials { password, ca, identity } =
        Credentials::of(options, ["ssl-ca", "ssl-cert", "ssl-key"]);
    let mode = options.get_ssl_mode();
    let tls = SslOpts::default()
        .with_root_certs(ca.into_iter().map(Into::into).collect())
        .with_client_identity(
            identity.map(|(cert, key)| ClientIdentity::new(cert.into(), key.into())),
        )
        .with_danger_accept_invalid_certs(matches!(
            mode,
            MySqlSslMode::Preferred | MySqlSslMode::Required
        ))
        .with_danger_skip_domain_validation(!matches!(mode, MySqlSslMode::VerifyIdentity));
    let in_the_clear = OptsBuilder::default()
        .ip_or_hostname(options.get_host().trim_matches(['[', ']']))
        .tcp_port(options.get_port())
        .socket(options.get_socket().map(|path| path.display().to_string()))
        .prefer_socket(false)
        .user(Some(options.get_username()))
        .pass(password)
        .max_allowed_packet(Some(MAX_EVENT_BYTES));
    let wants_tls = !matches!(mode, MySqlSslMode::Disabled) && options.get_socket().is_none();
    let mut connection =
        match Conn::new(in_the_clear.clone().ssl_opts(wants_tls.then_some(tls))).await {
            Err(Error::Driver(DriverError::NoClientSslFlagFromServer))
                if matches!(mode, MySqlSslMode::Preferred) =>
            {
                Conn::new(in_the_clear).await
            }
            connected => connected,
        }?;
    connection.query_drop(SESSION).await?;
    // Two readers with one id would throw each other off.
    let server_id = getrandom::u32().expect("the system has randomness") | 1 << 31;
    let request =
        BinlogStreamRequest::new(server_id).with_filename(file.as_bytes()).with_pos(offset);
    connection.get_binlog_stream(request).await
}
