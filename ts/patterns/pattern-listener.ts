// What a server and a publisher share: a listener whose connections each get a session.
import { Acceptor } from '../api/acceptor'
import type { Multiplexer } from '../channels/multiplexer'
import { nothing } from '../common/deadline'
import type { ListenOptions } from '../common/types'
import { KeepAlive } from '../runtime/keep-alive'
import { Pacer } from '../runtime/pacer'
import { ConnectionLink } from './connection-link'
import type { PatternOptions } from './options'
import type { NativeStager } from './stager'

export class PatternListener<Session extends { multiplexer: Multiplexer }> {
  readonly acceptor: Acceptor
  readonly sessions = new Map<Session, ConnectionLink>()
  readonly #keepAlive: KeepAlive
  #isClosing = false
  #onEmpty = nothing

  static listen(address: unknown, { manager, options, settings }: PatternOptions): Promise<Acceptor> {
    return Acceptor.open(manager, address, options as ListenOptions, false, settings)
  }

  constructor(
    acceptor: Acceptor,
    emitter: object,
    startSession: (link: ConnectionLink) => Session,
    stager?: NativeStager,
  ) {
    this.acceptor = acceptor
    this.#keepAlive = new KeepAlive(acceptor.driver)
    this.#keepAlive.set(true)
    const pacer = new Pacer(acceptor.driver)
    acceptor.start({
      connection: (connection, state) => {
        const link = new ConnectionLink(acceptor.driver, pacer, connection, state, stager)
        const session = startSession(link)
        this.sessions.set(session, link)
        link.start(session.multiplexer)
        connection.on('close', () => {
          this.sessions.delete(session)
          if (this.sessions.size === 0) this.#onEmpty()
        })
      },
      emitter,
    })
    acceptor.setRef(false)
  }

  setRef(wantsRef: boolean): void {
    if (!this.#isClosing) this.#keepAlive.set(wantsRef)
  }

  /**
   * Stops listening, which gives the last callers their sessions. Then it calls `closeSessions`, and resolves when the
   * ports are free and every connection has closed. Call it once.
   */
  async close(closeSessions: () => void): Promise<void> {
    this.#isClosing = true
    this.#keepAlive.set(true)
    const portsFree = this.acceptor.drain()
    const closed = new Promise<void>((resolve) => {
      this.#onEmpty = resolve
    })
    if (this.sessions.size === 0) this.#onEmpty()
    closeSessions()
    await Promise.all([portsFree, closed])
    this.#keepAlive.set(false)
  }

  destroySessions(reason: Error): void {
    for (const { multiplexer } of this.sessions.keys()) multiplexer.destroy(reason)
  }
}
