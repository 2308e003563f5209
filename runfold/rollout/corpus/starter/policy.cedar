@id("look-ups")
permit (principal == Principal::"support-agent", action in Action::"read", resource);

@id("refunds-up-to-50-or-approved")
permit (principal == Principal::"support-agent", action == Action::"refund", resource)
when { context.amount <= 5000 || context.approved };
