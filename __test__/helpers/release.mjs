import { readFileSync } from 'node:fs'
import { root } from './child.mjs'

/** Where `scripts/test-releases` unpacks the last release. */
export const release = `${root}target/last-release/`

/** The names on the `Breaks:` lines of the changelog's first section, which has what is new since the last release. */
export function listedBreaks(changelog = readFileSync(`${root}CHANGELOG.md`, 'utf8')) {
  const lines = changelog.split(/^## /m)[1].match(/^ +Breaks: .*/gm) ?? []
  return lines.flatMap((line) => [...line.matchAll(/`(.+?)`/g)].map(([, name]) => name))
}
