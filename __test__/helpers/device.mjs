// Starts children in front of a Soft-RoCE device whose limits are overridden: see ../verbs/device-limits.c.
import { readFileSync, writeFileSync } from 'node:fs'
import { root } from './child.mjs'

export const withDevice = (env) => ({ env: { LD_PRELOAD: `${root}target/device-limits.so`, ...env } })

/** In such a child: what the device has been told to register and deregister since the last call. */
export function takeRegistrations() {
  const lines = readFileSync(process.env.DEVICE_REGISTRATIONS, 'utf8').split('\n').filter(Boolean)
  writeFileSync(process.env.DEVICE_REGISTRATIONS, '')
  const [made, ended] = [[], []]
  for (const [change, start, length, isWritable] of lines.map((line) => line.split(' '))) {
    const list = change === '+' ? made : ended
    list.push({ start: Number(start), length: Number(length), isWritable: isWritable === '1' })
  }
  return { made, ended }
}
