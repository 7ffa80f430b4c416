//! Command-line flags generated from the library's `SETTINGS` table.

use anyhow::Result;
use clap::{Arg, ArgMatches, Command, FromArgMatches};
use ringleader::{Config, SETTINGS, Setting};

/// The settings passed on the command line, each with its unparsed value.
pub struct SettingFlags(pub Vec<(&'static Setting, String)>);

impl SettingFlags {
    /// Builds a `Config` from the environment variables, overridden by the flags.
    pub fn build_config(&self) -> Result<Config> {
        Ok(self
            .0
            .iter()
            .try_fold(Config::from_env()?, |config, (setting, value)| config.set(setting.name, value))?)
    }

    /// Returns setting `name` from its flag or else its environment variable, or `None` if unset or blank.
    pub fn get_value(&self, name: &str) -> Option<String> {
        let setting = SETTINGS.iter().find(|setting| setting.name == name)?;
        let flag =
            self.0.iter().find(|(flag_setting, _)| flag_setting.name == name).map(|(_, value)| value.clone());
        flag.or_else(|| std::env::var(setting.variable()).ok())
            .map(|value| value.trim().to_owned())
            .filter(|value| !value.is_empty())
    }
}

impl clap::Args for SettingFlags {
    fn augment_args(command: Command) -> Command {
        command.args(SETTINGS.iter().map(|setting| {
            let flag = Arg::new(setting.name).long(setting.name.replace('_', "-")).help_heading("Settings");
            let flag =
                flag.value_name("VALUE").help(format!("{} [env: {}]", setting.help, setting.variable()));
            if setting.is_switch {
                flag.num_args(0..=1).require_equals(true).default_missing_value("true")
            } else {
                flag
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SettingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let get_flag_value =
            |setting: &'static Setting| Some((setting, matches.get_one::<String>(setting.name)?.clone()));
        Ok(Self(SETTINGS.iter().filter_map(get_flag_value).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
