// Keeps one peer connected: dials it, and dials again with backoff whenever that fails or its connection is over.
import { dialSettings } from '../api/settings'
import type { AddressParts, DialSettings } from '../binding'
import { nothing } from '../common/deadline'
import { after, type Cancel } from '../common/timers'
import { ConnectionLink } from './connection-link'
import type { PatternOptions } from './options'

const FIRST_BACKOFF_MS = 20
const LONGEST_BACKOFF_MS = 1000

export interface DialHandler {
  handleLink(link: ConnectionLink): void
  handleDialError(error: Error): void
}

export class Redialler {
  readonly #addresses: (string | AddressParts)[]
  readonly #options: PatternOptions
  readonly #handler: DialHandler
  /** The caller's `retry` and `timeoutMs` are for the first dial alone. */
  #dialling: DialSettings
  readonly #stop = new AbortController()
  #hasWarned = false
  #backoffMs = FIRST_BACKOFF_MS
  #cancelTimer: Cancel = nothing

  constructor(addresses: (string | AddressParts)[], options: PatternOptions, handler: DialHandler) {
    this.#addresses = addresses
    this.#options = options
    this.#handler = handler
    this.#dialling = dialSettings(options.options)
  }

  async dial(): Promise<void> {
    const { manager, settings } = this.#options
    const [{ signal }, dialling] = [this.#stop, this.#dialling]
    this.#dialling = { localHost: dialling.localHost }
    try {
      const { driver } = manager
      const dial = { addresses: this.#addresses, settings, dialling, signal, keepsAlive: false }
      const [connection, state] = await manager.dial(dial)
      if (state.description.hasForeignRail) this.#warnOfForeignRail()
      if (signal.aborted) connection.destroy()
      else this.#handler.handleLink(new ConnectionLink(driver, connection, state))
    } catch (error) {
      if (signal.aborted) return
      this.redial()
      this.#handler.handleDialError(error as Error)
    }
  }

  #warnOfForeignRail(): void {
    if (this.#hasWarned) return
    this.#hasWarned = true
    const why = 'an array of addresses is the rails of one peer, but these lead to different peers, so only one is used'
    process.emitWarning(`${why}; give an RpcClient several servers as { servers: [...] }`, 'WeftWarning')
  }

  /** The peer has answered in earnest, so the next loss starts with a short wait. */
  resetBackoff(): void {
    this.#backoffMs = FIRST_BACKOFF_MS
  }

  redial(): void {
    if (this.#stop.signal.aborted) return
    // Jitter keeps a thousand clients from coming back all at once.
    this.#cancelTimer = after((this.#backoffMs * (1 + Math.random())) / 2, () => void this.dial(), false)
    this.#backoffMs = Math.min(2 * this.#backoffMs, LONGEST_BACKOFF_MS)
  }

  stop(): void {
    this.#cancelTimer()
    this.#stop.abort()
  }
}
